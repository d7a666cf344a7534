"""The config and its tables, except those in `hardware.py` and `sft.py`. The docstrings make `rl --help`."""

from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import Field, field_validator, model_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from rl_core import secrets
from rl_core.config.hardware import Inference, K8s, Slurm, Trainer
from rl_core.config.section import Count, CountOrAll, Section, Share, Text, Texts, conflict
from rl_core.config.sft import Sft
from rl_core.plugins import Average


class Sampling(Section):
    max_tokens: Count = 1024
    """The most tokens sampled in one turn."""
    temperature: float = Field(1.0, le=2)
    """Divides the logits, in the sampler and the trainer alike. From 0.01 to 2, as in vLLM."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the likeliest tokens that together have this probability."""
    top_k: CountOrAll = 0
    """Sample from this many of the likeliest tokens. 0 or -1: all."""
    stop: Texts = []
    """Strings that end a turn. The completion includes the one that ended it."""
    enable_thinking: bool | None = None
    """For chat templates that have this switch. Unset: the template's default."""

    @field_validator("temperature")
    @classmethod
    def _is_random(cls, temperature: float) -> float:
        if temperature < 0.01:  # vLLM would raise a smaller one to 0.01, and the trainer would not know
            raise ValueError("a group's rollouts must differ for it to teach anything. Use at least 0.01; 1.0 is usual")
        return temperature

    @field_validator("top_k")
    @classmethod
    def _leaves_a_choice(cls, top_k: int) -> int:
        if top_k == 1:
            raise ValueError("a group's rollouts must differ for it to teach anything. Use 2 or more, or 0 for all")
        return top_k

    @property
    def truncates(self) -> bool:
        return self.top_k > 0 or self.top_p < 1


class Lora(Section):
    enabled: bool = True
    """Train an adapter. false: train the model's own weights, which takes 16 bytes of memory for each."""
    r: int = Field(32, ge=1, le=512)
    """The adapter's rank."""
    alpha: float = Field(32, gt=0)
    """The adapter's output is multiplied by alpha / r."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the adapter's input. The sampler has none, so it adds noise to the importance ratio."""
    target_modules: Annotated[Texts, Field(min_length=1)] | None = None
    """The linear layers to adapt, such as ["q_proj", "v_proj"]. Unset: all but the head, routers and routed experts."""


class Env(Section):
    id: Text
    """A .py file, a folder, a name under ./environments, an installed module, or a bundled environment."""
    args: dict[str, Any] = {}
    """Keywords for the environment's load_environment()."""
    weight: float = Field(1.0, gt=0)
    """This environment's share of the groups, relative to the others."""
    name: Text | None = None
    """What metrics and rollouts call it. Unset: the id."""
    version: Text | None = None
    """Refuse to run unless the installed package has this version."""
    python: Text | None = None
    """Another interpreter to run it under, such as VENV/bin/python. It needs verifiers, but not Tercet or torch."""
    timeout: float = Field(600, gt=0)
    """A rollout fails when a reward function, or the environment between two turns, takes this many seconds."""
    time_limit: float = Field(7200, gt=0)
    """A rollout fails when its turns are not done after this many seconds, sampling included."""
    threads: bool | None = None
    """Run its synchronous reward functions and tools in threads. Unset: unless its source looks unsafe for that."""

    @model_validator(mode="after")
    def _names_no_key(self) -> Self:
        def check(table: dict[str, Any]) -> None:
            for key, value in table.items():
                if isinstance(value, dict):
                    check(value)
                elif key.endswith("key_var") and value and not secrets.is_variable_name(str(value)):
                    message = (
                        f"{key} takes the name of the variable that holds the key, such as MY_API_KEY, not the key"
                    )
                    raise conflict(message, "args")

        check(self.args)
        return self

    @property
    def label(self) -> str:
        return self.name or self.id

    @property
    def source(self) -> dict[str, Any]:
        """What makes two entries the same environment."""
        return self.model_dump(include={"id", "args", "version", "python", "threads"})


class Loss(Section):
    name: Text = "grpo"
    """One of grpo, dr_grpo, dapo, gspo, cispo and dppo; or "path/to/file.py:function", or "module:function"."""
    args: dict[str, Any] = {}
    """Keywords for the loss, such as { clip_high = 0.28 }."""
    average: Average | None = None
    """What weighs the same: each "token", "rollout" or "example"; or "constant". Unset: as the loss declares."""
    kl_weight: float = Field(0.0, ge=0)
    """Adds this times the KL divergence from the base model. It costs a forward pass."""
    entropy_weight: float = 0.0
    """Subtracts this times the entropy."""
    live: bool = False
    """When the loss's file is saved, check it and use it from the next step on."""


class Advantage(Section):
    name: Text | None = None
    """One of grpo, mean, leave_one_out, batch_std and length_penalty, or a function. Unset: as the loss declares."""
    args: dict[str, Any] = {}
    """Keywords for the advantage, such as { weight = 0.2 } for length_penalty."""


class Optimizer(Section):
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's weight decay."""
    betas: list[Annotated[float, Field(ge=0, lt=1)]] = Field([0.9, 0.999], min_length=2, max_length=2)
    """AdamW's two decay rates."""
    max_grad_norm: float = Field(1.0, gt=0)
    """A gradient with a larger norm is scaled down to this."""
    warmup_steps: int = Field(0, ge=0)
    """The learning rate rises linearly over this many steps."""
    decay: Literal["none", "linear", "cosine"] = "none"
    """How the learning rate falls toward 0 after the warm-up: "none", "linear" or "cosine"."""
    updates_per_step: int = Field(1, ge=1, le=1000)
    """Updates on each batch, all on the whole of it and against the same old logprobs."""


class Wandb(Section):
    project: Text = "tercet"
    """The Weights & Biases project. The presence of [wandb] turns logging on."""
    name: Text | None = None
    """The W&B run's name. Unset: the run folder's name."""
    entity: Text | None = None
    """The team or user that owns the project. Unset: your default."""


class Buffer(Section):
    online_difficulty_filtering: bool = False
    """Set an example aside when its group is flat, and revisit it only now and then."""
    easy_threshold: float | None = None
    """Set an example aside as easy when its group's mean reward is this or more."""
    hard_threshold: float | None = None
    """Set an example aside as hard when its group's mean reward is this or less."""
    easy_fraction: Share = 0.1
    """The share of the easy examples that each pass revisits."""
    hard_fraction: Share = 0.1
    """The share of the hard examples that each pass revisits."""
    max_refills: int = Field(0, ge=0)
    """For each batch, sample up to this many more groups in place of flat ones."""

    @model_validator(mode="after")
    def _leaves_a_middle(self) -> Self:
        easy, hard = self.easy_threshold, self.hard_threshold
        if easy is not None and hard is not None and hard >= easy:
            message = f"buffer.hard_threshold = {hard} must be below easy_threshold = {easy}, or all is set aside"
            raise conflict(message, "hard_threshold", "easy_threshold")
        return self

    @property
    def filters(self) -> bool:
        thresholds = self.easy_threshold, self.hard_threshold
        return self.online_difficulty_filtering or self.max_refills > 0 or thresholds != (None, None)


class EvalSampling(Section):
    max_tokens: Count | None = None
    """Replaces sampling.max_tokens in evals."""
    temperature: float | None = Field(None, ge=0, le=2)
    """Replaces sampling.temperature in evals. Unset: during training 0, with the exceptions in docs/evals.md."""
    top_p: float | None = Field(None, gt=0, le=1)
    """Replaces sampling.top_p in evals."""
    top_k: CountOrAll | None = None
    """Replaces sampling.top_k in evals."""
    stop: Texts | None = None
    """Replaces sampling.stop in evals."""
    enable_thinking: bool | None = None
    """Replaces sampling.enable_thinking in evals."""


class EvalEnv(Env):
    interval: Count | None = None
    """Replaces eval.interval for this environment."""
    num_examples: CountOrAll | None = None
    """Replaces eval.num_examples for this environment."""
    rollouts_per_example: Count | None = None
    """Replaces eval.rollouts_per_example for this environment."""


class Eval(Section):
    interval: Count = 50
    """Steps between evals."""
    num_examples: CountOrAll = 200
    """Examples in an eval. -1: all. 0: no evals, and no baseline."""
    rollouts_per_example: Count = 1
    """Rollouts of each example in an eval."""
    eval_base_model: bool = True
    """Evaluate before training, and give the baseline's verdict."""
    patience: Count | None = None
    """Stop early when this many evals in a row, of every evaluated environment, set no new best. Unset: never."""
    sampling: EvalSampling | None = None
    env: list[EvalEnv] = []


class Checkpoints(Section):
    interval: Count = 25
    """Steps between checkpoints. An evaluated step, the last step and a stop each get one too."""
    keep_last: CountOrAll = 3
    """How many to keep, beside the best by eval. -1: all. 0: the newest, and only until the run completes."""


class Adapters(Section):
    interval: Count = 50
    """Steps between snapshots of the weights alone."""
    keep_last: CountOrAll = -1
    """How many to keep. -1: all."""


class Config(BaseSettings):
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
    """A Hugging Face Hub name, or a folder with a transformers model in safetensors."""
    name: Text | None = None
    """Names the default run folder."""
    start_from: Text | None = None
    """Start from the weights of this run, checkpoint or PEFT adapter. The optimizer starts afresh."""
    max_steps: Count = 100
    """Steps to train. A step is one batch and one new version of the weights."""
    batch_size: int = Field(128, ge=1, le=2**20)
    """Rollouts in a batch: a multiple of rollouts_per_example. For `rl sft`, examples."""
    rollouts_per_example: int = 8
    """Rollouts in a group. Their rewards are compared with each other, so at least 2."""
    learning_rate: float = Field(1e-5, ge=0)
    """AdamW's peak learning rate. Without LoRA the default is a tenth of this, and for `rl sft` ten times as much."""
    max_seq_len: int = Field(4096, ge=64)
    """The length budget of a whole rollout, prompt included, in tokens."""
    max_staleness: int = Field(2, ge=0, le=64)
    """How many versions a sample may lag the weights it trains. 0 is synchronous training."""
    max_flat_steps: int = Field(25, ge=0)
    """After this many steps in a row in which every group is flat, save and stop with a verdict. 0: never."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Seeds the order of examples, the sampling and the adapter's initial weights."""
    output_dir: Text | None = None
    """The run folder. Unset: a new one under outputs/."""
    env_file: Texts = []
    """Files of NAME=value secrets, beside the config file or else in the working directory. Real variables win."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """One of "cuda", "cpu" and "auto": CUDA if present, else the CPU, with inference on an Apple GPU if present."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """One of "bfloat16", "float16", "float32" and "auto": on CUDA bfloat16, or float16 without it; else float32."""
    stall_timeout: float = Field(1800, gt=0)
    """When nothing has progressed for this many seconds, every stack is logged and what is stuck is restarted."""
    max_restarts: int = Field(3, ge=0)
    """How often a service or an environment is restarted without the run getting further. 0: never."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model, as some architectures need."""

    sampling: Sampling = Sampling()
    lora: Lora = Lora()
    env: list[Env]
    loss: Loss = Loss()
    advantage: Advantage = Advantage()
    optimizer: Optimizer = Optimizer()
    trainer: Trainer = Trainer()
    inference: Inference = Inference()
    wandb: Wandb | None = None
    buffer: Buffer | None = None
    eval: Eval | None = None
    checkpoints: Checkpoints = Checkpoints()
    adapters: Adapters | None = None
    sft: Sft | None = None
    slurm: Slurm | None = None
    k8s: K8s | None = None

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], init_settings: PydanticBaseSettingsSource, *_: Any, **__: Any
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        # `sources.py` layers RL_* variables between files and flags. A service must not apply them again.
        return (init_settings,)

    @field_validator("rollouts_per_example")
    @classmethod
    def _is_a_group(cls, size: int) -> int:
        if size < 2:
            raise ValueError("a rollout learns by comparison with the others of its group. Use 2 or more; 8 is usual")
        return size

    @model_validator(mode="before")
    @classmethod
    def _sft_needs_no_env(cls, table: Any) -> Any:
        return {"env": []} | table if isinstance(table, dict) and "sft" in table else table

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if not (self.env or self.sft):
            raise conflict('nothing to train on. Add an [[env]] table, or for `rl sft`: [sft] data = "FILE"', "env")
        if "learning_rate" not in self.model_fields_set:
            self.learning_rate = (1e-6, 1e-5, 1e-4)[self.lora.enabled + self.is_sft]
        size = 1 if self.is_sft else self.rollouts_per_example
        if extra := self.batch_size % size:
            nearest = " or ".join(str(n) for n in (self.batch_size - extra, self.batch_size - extra + size) if n)
            raise conflict(
                f"batch_size = {self.batch_size} is not whole groups of rollouts_per_example = {size}. "
                f"Set batch_size to {nearest}",
                "batch_size",
                "rollouts_per_example",
            )
        for key, envs in (("env", self.env), ("eval.env", self.eval.env if self.eval else [])):
            labels = [env.label for env in envs]
            if twice := next((label for label in labels if labels.count(label) > 1), None):
                raise conflict(f'two [[{key}]] entries are called "{twice}". Give each its own name = "..."', key)
        return self

    @property
    def eval_envs(self) -> list[EvalEnv]:
        """What [eval] evaluates, with its defaults filled in: its own entries, or else the training environments."""
        if not self.eval or self.is_sft:
            return []
        defaults = self.eval.model_dump(include={"interval", "num_examples", "rollouts_per_example"})
        envs = [EvalEnv(**defaults | env.model_dump(exclude_none=True)) for env in self.eval.env or self.env]
        return [env for env in envs if env.num_examples]

    @property
    def may_evaluate(self) -> bool:
        """Without [eval], a run evaluates each of its environments that turns out to have held-out examples."""
        return bool(self.eval_envs if self.eval else self.env)

    @property
    def eval_sampling(self) -> Sampling:
        own = self.eval.sampling.model_dump(exclude_none=True) if self.eval and self.eval.sampling else {}
        return self.sampling.model_copy(update=own)  # not validated again: an eval may be greedy

    @property
    def is_sft(self) -> bool:
        """`rl sft` sets any [[env]] aside."""
        return not self.env

    @property
    def machines(self) -> tuple[int, int] | None:
        """The trainer's and inference's, or None if they share one."""
        if not (self.trainer.machines or self.inference.machines):
            return None
        return self.trainer.machines or 1, 0 if self.is_sft or self.inference.url else self.inference.machines or 1

    @property
    def groups_per_batch(self) -> int:
        return self.batch_size // self.rollouts_per_example

    def with_secrets(self) -> Self:
        """Returns it with each ${secret:NAME} replaced by that variable, if it is set."""
        table = self.model_dump(exclude_unset=True)
        return self if secrets.by_value(table) == table else self.model_validate(secrets.by_value(table))

    def to_toml(self, to_pass_on: bool = False) -> str:
        """A secret variable's value is written as its name. `to_pass_on` also drops credentials that were typed in."""
        table = secrets.by_name(self.model_dump(exclude_none=True))
        return tomli_w.dumps(secrets.without_literals(table) if to_pass_on else table)
