"""These tables say how rollouts are made: the environments, the sampling, and which examples are drawn."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from rl_core import secrets
from rl_core.config.section import Count, CountOrAll, Section, Share, Text, Texts, Version, conflict

MIN_TEMPERATURE = 0.01  # vLLM would raise a smaller one to this, and the trainer would not know


class Sampling(Section):
    """The [sampling] table says how the policy samples a turn during training."""

    max_tokens: Count = 1024
    """The most tokens that are sampled in one turn."""
    temperature: float = Field(1.0, le=2)
    """The logits are divided by this, in the sampler and the trainer alike. It is from 0.01 to 2, as in vLLM."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the likeliest tokens that together have this probability (nucleus sampling)."""
    top_k: CountOrAll = 0
    """Sample from this many of the likeliest tokens. 0 or -1: from all of them."""
    stop: Texts = []
    """Strings that end a turn. The completion includes the one that ended it."""
    enable_thinking: bool | None = None
    """Turn thinking on or off, if the chat template has this switch. Unset: the template's default."""

    @field_validator("temperature")
    @classmethod
    def _check_not_greedy(cls, temperature: float) -> float:
        if temperature < MIN_TEMPERATURE:
            raise ValueError("a group's rollouts must differ for it to teach anything. Use at least 0.01; 1.0 is usual")
        return temperature

    @field_validator("top_k")
    @classmethod
    def _check_leaves_a_choice(cls, top_k: int) -> int:
        if top_k == 1:
            raise ValueError("a group's rollouts must differ for it to teach anything. Use 2 or more, or 0 for all")
        return top_k

    @property
    def truncates(self) -> bool:
        """Tells whether top-k or top-p cuts off the tail of the distribution."""
        return self.top_k > 0 or self.top_p < 1


class Images(Section):
    """The [images] table says whether the model sees images, and how they are prepared for it."""

    enabled: bool = True
    """Load the vision tower, so that prompts may hold images. The presence of [images] turns that on.
    Without the table it is on for SmolVLM and Qwen-VL, and off for Qwen3.5, which is mostly used on text."""
    processor: dict[str, Any] = {}
    """Settings of the model's image processor, which decide how many tokens an image takes.
    Examples: { do_image_splitting = false } for SmolVLM, and { max_pixels = 262144 } for Qwen."""


class Env(Section):
    """An [[env]] table names one verifiers environment, and says how to run it."""

    id: Text
    """The environment: a .py file, a folder, a name under ./environments, an installed module, or a bundled one."""
    args: dict[str, Any] = {}
    """Keyword arguments for the environment's load_environment()."""
    system_prompt: Text | None = None
    """Replaces the system message of the environment's prompts, or adds one."""
    system_prompt_file: Text | None = None
    """A file with that text, such as `rl gepa` writes. The run stores the text as system_prompt."""
    weight: float = Field(1.0, gt=0)
    """This environment's share of the groups, relative to the other environments."""
    name: Text | None = None
    """The environment's name in metrics and rollouts. Unset: the id."""
    version: Text | None = None
    """Refuse to run unless the installed package has this version."""
    python: Text | None = None
    """Another interpreter to run the environment, such as VENV/bin/python. It needs verifiers, not Tercet or torch."""
    verifiers: Version | None = None
    """Run the environment under this version of verifiers, such as "0.4.0", which uv installs apart and caches."""
    requirements: Texts = []
    """What uv installs beside that verifiers, such as the environment's own package."""
    timeout: float = Field(600, gt=0)
    """A rollout fails when a reward function, or the environment between two turns, takes this many seconds."""
    time_limit: float = Field(7200, gt=0)
    """A rollout fails when its turns are not done after this many seconds, sampling included."""
    threads: bool | None = None
    """Run synchronous reward functions and tools in threads. Unset: yes, unless their source looks unsafe for that."""

    @model_validator(mode="after")
    def _check_args(self) -> Self:
        _refuse_pasted_keys(self.args)
        if self.verifiers and self.python:
            raise conflict("verifiers has an interpreter made, and python names one. Keep one", "verifiers", "python")
        if self.requirements and not self.verifiers:
            raise conflict(
                'requirements are installed beside a stated version. Add verifiers = "0.4.0"', "requirements"
            )
        return self

    @property
    def label(self) -> str:
        return self.name or self.id

    @property
    def source(self) -> dict[str, Any]:
        """Two entries are the same environment if they agree in these keys."""
        keys = {"id", "args", "system_prompt", "version", "python", "verifiers", "requirements", "threads"}
        return self.model_dump(include=keys)


def _refuse_pasted_keys(args: dict[str, Any]) -> None:
    """Raises if an argument such as `api_key_var`, at any depth, holds a key instead of a variable's name."""
    for name, value in args.items():
        if isinstance(value, dict):
            _refuse_pasted_keys(value)
        elif name.endswith("key_var") and value and not secrets.is_variable_name(str(value)):
            message = f"{name} takes the name of the variable that holds the key, such as MY_API_KEY, not the key"
            raise conflict(message, "args")


class Buffer(Section):
    """The [buffer] table spends fewer rollouts on examples that are too easy or too hard to teach anything."""

    online_difficulty_filtering: bool = False
    """Set an example aside when its group is flat (all rewards are equal), and revisit it only now and then."""
    easy_threshold: float | None = None
    """Set an example aside as easy when its group's mean reward is this or more."""
    hard_threshold: float | None = None
    """Set an example aside as hard when its group's mean reward is this or less."""
    easy_fraction: Share = 0.1
    """The share of the easy examples that is revisited in each epoch (pass over the examples)."""
    hard_fraction: Share = 0.1
    """The share of the hard examples that is revisited in each epoch."""
    max_refills: int = Field(0, ge=0)
    """Dynamic sampling, as in DAPO: for each batch, sample up to this many more groups to replace flat ones."""

    @model_validator(mode="after")
    def _check_thresholds(self) -> Self:
        easy = self.easy_threshold
        hard = self.hard_threshold
        if easy is not None and hard is not None and hard >= easy:
            message = f"buffer.hard_threshold = {hard} must be below easy_threshold = {easy}, or all is set aside"
            raise conflict(message, "hard_threshold", "easy_threshold")
        return self

    @property
    def filters(self) -> bool:
        """Tells whether any setting makes the run skip examples or replace groups."""
        has_threshold = self.easy_threshold is not None or self.hard_threshold is not None
        return self.online_difficulty_filtering or self.max_refills > 0 or has_threshold
