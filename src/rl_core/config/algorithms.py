"""These tables say which algorithm trains each environment, and which model teaches."""

from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from rl_core import secrets
from rl_core.config.rollouts import Env, Sampling
from rl_core.config.section import Count, Section, Text, conflict
from rl_core.config.training import Advantage, Loss
from rl_core.errors import InputError
from rl_core.plugins import BUILT_IN, CLIPPED_LOSSES, GROUP_ADVANTAGES, PluginKind, PluginSource

# A config is validated without running any loss's file. So these repeat what the built-in ones declare.
NEED_A_TEACHER = ("opd", "sft", "judge")
HAVE_NO_ADVANTAGE = ("opd", "opsd", "sft")
COMPARE_LOGPROBS = ("opd", "opsd")


class TrainingEnv(Env):
    """An [[env]] table that is trained on may also name its own algorithm."""

    loss: Loss | None = None
    advantage: Advantage | None = None

    @field_validator("loss", "advantage", mode="before")
    @classmethod
    def _take_a_name_alone(cls, value: Any, info: ValidationInfo) -> Any:
        is_loss = info.field_name == "loss"
        if is_loss and isinstance(value, dict) and "name" not in value:
            raise ValueError("it takes nothing from the run's [loss], so it needs a name too")
        return {"name": value} if isinstance(value, str) else value

    @property
    def has_own_algorithm(self) -> bool:
        return self.loss is not None or self.advantage is not None

    def keys_for_eval(self) -> dict[str, Any]:
        return self.model_dump(exclude={"loss", "advantage"})


class EndpointClient(Section):
    base_url: Annotated[str, Field(pattern=r"^https?://")]
    """The model's OpenAI-compatible URL. For a teacher's logprobs, the server must be vLLM."""
    api_key_var: Text | None = None
    """The variable that holds the endpoint's key. Unset: no key is sent."""

    @model_validator(mode="after")
    def _check_names_a_variable(self) -> Self:
        if self.api_key_var and not secrets.is_variable_name(self.api_key_var):
            message = "api_key_var takes the name of the variable that holds the key, such as MY_API_KEY, not the key"
            raise conflict(message, "api_key_var")
        return self


class TeacherSampling(Section):
    max_tokens: Count | None = None
    """Replaces sampling.max_tokens when the teacher writes."""
    temperature: float | None = Field(None, ge=0, le=2)
    """Replaces sampling.temperature in the teacher's rollouts."""
    enable_thinking: bool | None = None
    """Replaces sampling.enable_thinking when the teacher writes."""


class Teacher(Section):
    model: Text
    """The teacher: a Hub name, or the folder of a model, an adapter or a run, which Tercet then serves.
    With [teacher.client], it is the model's name at that endpoint."""
    client: EndpointClient | None = None
    sampling: TeacherSampling | None = None


class AlgorithmChoice(NamedTuple):
    """Says which loss and advantage train some of the environments."""

    loss: Loss
    advantage: Advantage
    envs: list[str]  # their labels
    env_index: int | None = None  # of the [[env]] that names it. None for the run's own

    @property
    def label(self) -> str:
        """Names it in metrics and checkpoints. The run's own has the empty name."""
        return "" if self.env_index is None else self.envs[0]

    @property
    def key_prefix(self) -> str:
        return "" if self.env_index is None else f"env.{self.env_index}."

    @property
    def has_no_advantage(self) -> bool:
        """Tells whether the built-in names show that every advantage is 0."""
        return self.advantage.name == "none" or (self.loss.name in HAVE_NO_ADVANTAGE and not self.advantage.name)

    @property
    def compares_rollouts(self) -> bool:
        """Tells whether the built-in names show that the advantage compares a group's rollouts with each other."""
        if self.advantage.name:
            return self.advantage.name in GROUP_ADVANTAGES
        return self.loss.name in BUILT_IN["loss"] and not self.has_no_advantage

    @property
    def may_need_teacher(self) -> bool:
        return self.loss.name in NEED_A_TEACHER or self.loss.name not in BUILT_IN["loss"]

    def mentions(self, word: str) -> bool | None:
        """Searches the loss's file, since running it may import torch. For a loss in a module, it returns None."""
        if self.loss.name in CLIPPED_LOSSES:  # they share a file
            return False
        if self.loss.name not in BUILT_IN["loss"] and ".py:" not in self.loss.name:
            return None
        try:
            return word in PluginSource.find("loss", self.loss.name).read()
        except InputError:  # the trainer will say so
            return None

    def source_name(self, kind: PluginKind) -> str:
        """Returns the name under which the run keeps the file of its loss or its advantage."""
        return self.key_prefix + kind


def choose_algorithms(envs: list[TrainingEnv], loss: Loss, advantage: Advantage) -> list[AlgorithmChoice]:
    """Returns the run's own algorithm if any environment uses it, and then one for each that names another."""
    choices = []
    plain_envs = [env.label for env in envs if not env.has_own_algorithm]
    if plain_envs or not envs:
        choices.append(AlgorithmChoice(loss, advantage, plain_envs))
    for index, env in enumerate(envs):
        if env.has_own_algorithm:  # a loss of its own brings the advantage that it declares
            choices.append(AlgorithmChoice(env.loss or loss, env.advantage or Advantage(), [env.label], index))
    return choices


def check_has_teacher(choices: list[AlgorithmChoice], teacher: Teacher | None) -> None:
    for choice in choices:
        if choice.loss.name in NEED_A_TEACHER and not teacher:
            key = f"{choice.key_prefix}loss"
            raise conflict(f'{key} "{choice.loss.name}" needs a teacher. Add: [teacher] model = "NAME"', "loss", "env")


def check_sampling(choices: list[AlgorithmChoice], sampling: Sampling) -> None:
    """A teacher's logprobs are untempered. Against any others, even an equal teacher would seem to disagree."""
    for choice in choices:
        if choice.loss.name in COMPARE_LOGPROBS and (sampling.temperature != 1 or sampling.truncates):
            raise conflict(
                f'the loss "{choice.loss.name}" compares whole distributions at temperature 1. '
                "Remove temperature, top_p and top_k from [sampling]",
                "sampling",
            )
