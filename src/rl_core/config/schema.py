"""`Config` holds every setting of a run. The docstring under each key is what `rl --help` and the reference print."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

import tomli_w
from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator, model_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from rl_core import secrets
from rl_core.config.algorithms import (
    AlgorithmChoice,
    Teacher,
    TrainingEnv,
    check_has_teacher,
    check_sampling,
    choose_algorithms,
)
from rl_core.config.evals import Eval, EvalEnv
from rl_core.config.gepa import Gepa
from rl_core.config.hardware import Inference, K8s, Slurm, TrainerSettings
from rl_core.config.rollouts import Buffer, Env, Images, Sampling
from rl_core.config.section import Count, Text, Texts, conflict
from rl_core.config.sft import Sft
from rl_core.config.training import Adapters, Advantage, Checkpoints, Lora, Loss, Optimizer, Wandb

# These are for RL with LoRA. docs/reference/benchmarks.md has the measurements behind them.
GROUP_SIZE = 4
EXTRA_ROLLOUTS = 8
ADVANTAGE = "max_rl"
GROUPS_PER_BATCH = 8
AUTO_RATE_BETAS = [0.5, 0.999]
AUTO_RATE_STALENESS = 1
# These are the field's usual values.
STATED_RATE_STALENESS = 2
FULL_FINETUNE_GROUP_SIZE = 8
LARGE_BATCH_SIZE = 128  # for SFT, and for RL on all weights
RL_FULL_FINETUNE_LEARNING_RATE = 1e-6
SFT_LORA_LEARNING_RATE = 1e-4
SFT_FULL_FINETUNE_LEARNING_RATE = 1e-5


class MachineCounts(NamedTuple):
    trainer: int
    inference: int


class Config(BaseSettings):
    """A config is one TOML file, validated: the top-level keys, and then one field for each table."""

    model_config = SettingsConfigDict(
        extra="forbid",
        strict=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        env_prefix="RL_",
        env_nested_delimiter="__",
        enable_decoding=False,
    )

    model: Text
    """The model to train: a Hugging Face Hub name, or a folder with a transformers model in safetensors.
    If it names an adapter, the run starts from that, on its base model."""
    chat_template: Text | None = None
    """The chat template: a Jinja file, another model whose template to use, "plain" or "none".
    Unset: the one that start_from was trained with, or else the model's own, or else "plain"."""
    quantization: Literal["none", "nf4"] | None = None
    """With "nf4", the base model is kept in 4 bits under LoRA (QLoRA). That changes the model.
    Unset: as start_from was trained, or else as the model's files are."""
    name: Text | None = None
    """The run's name, with which the name of the default run folder starts."""
    start_from: Text | None = None
    """Start from the weights of this run, checkpoint or PEFT adapter. The optimizer starts afresh.
    An adapter brings its own rank, alpha and layers."""
    max_steps: Count = 100
    """The number of steps to train. A step is one batch and one new version of the weights."""
    batch_size: int = Field(GROUPS_PER_BATCH * GROUP_SIZE, ge=1, le=2**20)
    """The number of rollouts in a batch, a multiple of rollouts_per_example. For `rl sft`, the number of examples.
    The default is 8 groups, or 32 groups of one. For `rl sft`, and for RL on all weights, it is 128."""
    rollouts_per_example: Count = GROUP_SIZE
    """The group size. It is at least 2 if the advantage compares a group's rewards, as most do.
    For RL on all weights, the default is 8. For the losses opd and sft without an advantage, it is 1."""
    extra_rollouts: int = Field(EXTRA_ROLLOUTS, ge=0, le=1024)
    """A group gets this many more rollouts if its rewards are all equal, and in the lower half of their range.
    They come on top of batch_size.
    The default is 0 if rollouts_per_example, loss.name or advantage.name is stated, and for RL on all weights."""
    learning_rate: Annotated[float, Field(ge=0)] | Literal["auto"] = "auto"
    """The peak learning rate: a number, or "auto".
    For RL with LoRA, "auto" sets itself by how far each update moves the policy.
    Otherwise it is 1e-6 for RL on all weights, 1e-4 for `rl sft` with LoRA, and 1e-5 for `rl sft` on all weights."""
    max_seq_len: int = Field(4096, ge=64, le=2**24)
    """The most tokens in a rollout, counting the prompt and all turns (the context length)."""
    max_staleness: int = Field(AUTO_RATE_STALENESS, ge=0, le=64)
    """How far off-policy a rollout may be: by how many versions its sampler may lag the weights that it trains.
    0 is synchronous, on-policy training. Unless the learning rate sets itself, the default is 2."""
    max_flat_steps: int | None = Field(None, ge=0)
    """Save, stop and say why after this many steps in a row in which every group is flat (its rewards are all equal).
    0: never. Unset: as many steps as hold 400 groups, and at least 25."""
    seed: int = Field(0, ge=0, lt=2**63)
    """The seed for the order of examples, the sampling and the adapter's initial weights."""
    output_dir: Text | None = None
    """The run folder. Unset: a new one under outputs/."""
    env_file: Texts = []
    """Files of secrets as NAME=value lines, beside the config file or else in the working directory.
    A variable that is already set keeps its value."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """The device: "cuda", "cpu" or "auto".
    "auto" is CUDA if present, and otherwise the CPU, with inference on an Apple GPU if there is one."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The precision: "bfloat16", "float16", "float32" or "auto".
    "auto" is bfloat16 on CUDA, float16 on a GPU that lacks bfloat16, and otherwise float32."""
    stall_timeout: float = Field(1800, gt=0)
    """When nothing has progressed for this many seconds, all stack traces are logged and what is stuck is restarted."""
    max_restarts: int = Field(3, ge=0)
    """How many times a service or an environment is restarted without the run getting further. 0: never."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model, as some architectures need."""

    sampling: Sampling = Sampling()
    lora: Lora = Lora()
    images: Images | None = None
    env: list[TrainingEnv]
    loss: Loss = Loss()
    advantage: Advantage = Advantage()
    teacher: Teacher | None = None
    optimizer: Optimizer = Optimizer()
    trainer: TrainerSettings = TrainerSettings()
    inference: Inference = Inference()
    wandb: Wandb | None = None
    buffer: Buffer | None = None
    eval: Eval | None = None
    checkpoints: Checkpoints = Checkpoints()
    adapters: Adapters | None = None
    sft: Sft | None = None
    gepa: Gepa | None = None
    slurm: Slurm | None = None
    k8s: K8s | None = None

    @property
    def is_sft(self) -> bool:
        """Tells whether the run is supervised. `rl sft` empties the [[env]] list, and RL needs an entry there."""
        return not self.env

    @property
    def _is_lora_rl(self) -> bool:
        return self.lora.enabled and not self.is_sft

    @property
    def algorithms(self) -> list[AlgorithmChoice]:
        return choose_algorithms(self.env, self.loss, self.advantage)

    @property
    def asks_policy(self) -> bool:
        """Tells whether an algorithm is seen to declare that it needs the policy's logprobs from its servers."""
        return any(choice.mentions("policy_logprobs") for choice in self.algorithms)

    @property
    def uses_teacher(self) -> bool:
        """Tells whether some loss may ask the teacher. In a comparison, only some arms may do so."""
        return bool(self.teacher) and not self.is_sft and any(choice.may_need_teacher for choice in self.algorithms)

    @property
    def serves_teacher(self) -> bool:
        """Tells whether the run starts a server for its teacher."""
        return bool(self.teacher and self.uses_teacher and not self.teacher.client)

    def as_teacher(self, model: str, max_seq_len: int, lora: Lora) -> Self:
        """Returns the settings with which the teacher's server is planned and started."""
        engine = self.inference.model_dump(include={"backend", "python", "version"})
        changes = {
            "model": model,
            "chat_template": None,
            "quantization": None,
            "max_seq_len": max_seq_len,
            "max_staleness": 0,
            "rollouts_per_example": 1,
            "lora": lora,
            "inference": Inference(**engine),
            "trainer": TrainerSettings(),
        }
        return self.model_copy(update=changes)

    def synchronous(self) -> Self:
        """Returns the settings of a run whose services take turns, in which no rollout can be stale."""
        return self.model_copy(update={"max_staleness": 0})

    @property
    def groups_per_batch(self) -> int:
        return self.batch_size // self.rollouts_per_example

    @property
    def eval_envs(self) -> list[EvalEnv]:
        """Lists what [eval] evaluates, with defaults filled in: its own entries, or else the training environments."""
        if not self.eval or self.is_sft:
            return []
        defaults = self.eval.model_dump(include={"interval", "num_examples", "rollouts_per_example"})
        envs = []
        for entry in self.eval.env or self.env:
            settings = defaults | entry.model_dump(exclude_none=True, exclude={"loss", "advantage"})
            env = EvalEnv(**settings)
            if env.num_examples:
                envs.append(env)
        return envs

    @property
    def may_evaluate(self) -> bool:
        """Tells whether the run may have evals."""
        if self.eval:
            return bool(self.eval_envs)
        # Without [eval], a run evaluates each of its environments that turns out to have held-out examples.
        return bool(self.env)

    @property
    def eval_sampling(self) -> Sampling:
        """Returns [sampling] with the keys of [eval.sampling] applied."""
        overrides = {}
        if self.eval and self.eval.sampling:
            overrides = self.eval.sampling.model_dump(exclude_none=True)
        return self.sampling.model_copy(update=overrides)  # not validated again, since an eval may be greedy

    @property
    def machines(self) -> MachineCounts | None:
        """Returns how many machines the trainer and inference each have, or None if the run is on one machine."""
        if not self.trainer.machines and not self.inference.machines:
            return None
        trainer_machines = self.trainer.machines or 1
        if self.is_sft or self.inference.url:  # the run starts no server
            return MachineCounts(trainer_machines, inference=0)
        return MachineCounts(trainer_machines, inference=self.inference.machines or 1)

    def describe_batch(self) -> str:
        """Says in words what a batch of RL holds."""
        if self.rollouts_per_example == 1 and not self.extra_rollouts:
            return f"{self.batch_size} examples with one rollout each"
        groups = f"{self.groups_per_batch} groups of {self.rollouts_per_example} rollouts"
        if not self.extra_rollouts:
            return groups
        return f"{groups}, and {self.extra_rollouts} more for a group that finds nothing"

    def with_secrets(self) -> Self:
        """Returns the config with each ${secret:NAME} replaced by that variable, if it is set."""
        table = self.model_dump(exclude_unset=True)
        resolved = secrets.by_value(table)
        if resolved == table:
            return self
        return self.model_validate(resolved)

    def to_toml(self, to_pass_on: bool = False) -> str:
        """Returns the config as TOML, with ${secret:NAME} in place of each secret variable's value.

        With `to_pass_on`, credentials that were typed into the config are left out too.
        """
        table = secrets.by_name(self.model_dump(exclude_none=True))
        if to_pass_on:
            table = secrets.without_literals(table)
        return tomli_w.dumps(table)

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], init_settings: PydanticBaseSettingsSource, *_: Any, **__: Any
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        # `sources.py` layers RL_* variables between files and flags. A service must not apply them again.
        return (init_settings,)

    @field_validator("learning_rate", mode="wrap")
    @classmethod
    def _check_learning_rate(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(value)
        except ValidationError:  # it would give one message for each of the two forms
            raise ValueError('it must be "auto", or a finite number of 0 or more, without quotes') from None

    @model_validator(mode="before")
    @classmethod
    def _let_sft_omit_env(cls, table: Any) -> Any:
        if isinstance(table, dict) and "sft" in table:
            return {"env": []} | table
        return table

    @model_validator(mode="after")
    def _complete_and_check(self) -> Self:
        if not self.env and not self.sft:
            raise conflict('nothing to train on. RL needs an [[env]] table, and `rl sft`: [sft] data = "FILE"', "env")
        self._check_optimizer()
        self._choose_group_defaults()
        self._choose_batch_size()
        self._choose_update_defaults()
        if not self.is_sft:
            _check_whole_groups(self.batch_size, self.rollouts_per_example)
            self._check_algorithms()
        _check_labels_differ(self.env, "env")
        if self.eval:
            _check_labels_differ(self.eval.env, "eval.env")
        return self

    def _check_optimizer(self) -> None:
        if self.optimizer.name == "sgd" and self.learning_rate == "auto":
            raise conflict("SGD needs a far higher rate than the default gives. State learning_rate", "optimizer")

    def _check_algorithms(self) -> None:
        check_has_teacher(self.algorithms, self.teacher)
        check_sampling(self.algorithms, self.sampling)
        if self.teacher and not self.uses_teacher and "name" not in self.loss.model_fields_set:
            raise conflict('the default loss has no use for [teacher]. Add loss = "opd", "sft" or "judge"', "teacher")
        if self.serves_teacher and self.machines:
            message = "a run that spans machines serves no teacher. Start one, and name it in [teacher.client]"
            raise conflict(message, "teacher")
        if self.rollouts_per_example == 1 and any(choice.compares_rollouts for choice in self.algorithms):
            raise conflict(
                "rollouts_per_example = 1: a rollout learns by comparison with the others of its group. "
                "Use 2 or more, or leave it out",
                "rollouts_per_example",
            )

    def _choose_group_defaults(self) -> None:
        """RL with LoRA seeks out and favours rare successes, unless the config says how its groups are to be used."""
        stated = self.model_fields_set
        states_algorithm = "name" in self.loss.model_fields_set or bool(self.advantage.name)
        has_env_algorithm = any(env.has_own_algorithm for env in self.env)
        states_groups = "rollouts_per_example" in stated or states_algorithm or has_env_algorithm
        favours_rare_successes = self._is_lora_rl and not states_groups
        if favours_rare_successes:
            self.advantage = self.advantage.model_copy(update={"name": ADVANTAGE})
        if "extra_rollouts" not in stated:
            self.extra_rollouts = EXTRA_ROLLOUTS if favours_rare_successes else 0
        if "rollouts_per_example" in stated:
            return
        # Self-distillation keeps its groups, since it may learn from a sibling.
        if self.env and all(choice.has_no_advantage and choice.loss.name != "opsd" for choice in self.algorithms):
            self.rollouts_per_example = 1
        elif not self.lora.enabled:
            self.rollouts_per_example = FULL_FINETUNE_GROUP_SIZE

    def _choose_batch_size(self) -> None:
        if "batch_size" in self.model_fields_set:
            return
        if not self._is_lora_rl:
            self.batch_size = LARGE_BATCH_SIZE
        elif self.rollouts_per_example > 1:
            self.batch_size = GROUPS_PER_BATCH * self.rollouts_per_example

    def _choose_update_defaults(self) -> None:
        """Replaces "auto" by a fixed rate where it cannot set itself. Where it can, two defaults change to suit it."""
        if self.learning_rate == "auto" and self.is_sft:
            self.learning_rate = SFT_LORA_LEARNING_RATE if self.lora.enabled else SFT_FULL_FINETUNE_LEARNING_RATE
        elif self.learning_rate == "auto" and not self.lora.enabled:
            self.learning_rate = RL_FULL_FINETUNE_LEARNING_RATE

        sets_itself = self.learning_rate == "auto"
        if "max_staleness" not in self.model_fields_set:
            self.max_staleness = AUTO_RATE_STALENESS if sets_itself else STATED_RATE_STALENESS
        if sets_itself and "betas" not in self.optimizer.model_fields_set:
            self.optimizer = self.optimizer.model_copy(update={"betas": list(AUTO_RATE_BETAS)})


def _check_whole_groups(batch_size: int, group_size: int) -> None:
    remainder = batch_size % group_size
    if remainder == 0:
        return
    smaller = batch_size - remainder
    larger = smaller + group_size
    nearest = f"{smaller} or {larger}" if smaller else f"{larger}"
    raise conflict(
        f"batch_size = {batch_size} is not whole groups of rollouts_per_example = {group_size}. "
        f"Set batch_size to {nearest}",
        "batch_size",
        "rollouts_per_example",
    )


def _check_labels_differ(envs: Sequence[Env], key: str) -> None:
    labels = [env.label for env in envs]
    for label in labels:
        if labels.count(label) > 1:
            raise conflict(f'two [[{key}]] entries are called "{label}". Give each its own name = "..."', key)
