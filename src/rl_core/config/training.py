"""These tables say how the weights are updated, and what is saved and logged on the way."""

from typing import Annotated, Any, Literal

from pydantic import Field

from rl_core.algorithm.declaration import Average
from rl_core.config.section import Count, CountOrAll, Section, Text, Texts


class Lora(Section):
    enabled: bool = True
    """Train a LoRA adapter. false: full fine-tuning, which takes 16 bytes of memory for each of the model's weights."""
    r: int = Field(32, ge=1, le=512)
    """The adapter's rank."""
    alpha: float = Field(32, gt=0)
    """The adapter's output is multiplied by alpha / r."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the adapter's input. The sampler has none, so it adds noise to the importance ratio."""
    target_modules: Annotated[Texts, Field(min_length=1)] | None = None
    """The linear layers to adapt, such as ["q_proj", "v_proj"]. Unset: all but the head, routers and routed experts."""


class Loss(Section):
    name: Text = "grpo"
    """The loss, or a whole algorithm: grpo, dr_grpo, dapo, gspo, cispo, dppo, ipo, sapo, top_entropy, adaptive_kl,
    echo, opd, opsd, sft or judge. Name your own as "file.py:function" or "module:function"."""
    args: dict[str, Any] = {}
    """Keyword arguments for the loss and its hooks, such as { clip_high = 0.28 }."""
    average: Average | None = None
    """Loss aggregation: each "token", "rollout" or "example" weighs the same, or the sum is divided by a "constant".
    Unset: as the loss declares."""
    kl_weight: float = Field(0.0, ge=0)
    """The weight of a KL penalty against the base model (the reference policy). It costs a forward pass."""
    entropy_weight: float = 0.0
    """The weight of an entropy bonus: this times the entropy is subtracted from the loss."""
    live: bool = False
    """Hot reloading: when the loss's file is saved, check it and use it from the next step on."""


class Advantage(Section):
    name: Text | None = None
    """The advantage estimator: grpo, max_rl, mean, leave_one_out (RLOO), batch_std, length_penalty, discounted, none,
    or your own. Unset: as the loss declares.
    In RL with LoRA it is max_rl, unless loss.name or rollouts_per_example is stated."""
    args: dict[str, Any] = {}
    """Keyword arguments for the advantage, such as { weight = 0.2 } for length_penalty."""


class Optimizer(Section):
    name: Text = "adamw"
    """The optimizer: adamw, sgd or muon, or your own as "file.py:function" or "module:function"."""
    args: dict[str, Any] = {}
    """Keyword arguments for the optimizer, such as { momentum = 0.9 } for sgd."""
    weight_decay: float = Field(0.0, ge=0)
    """The weight decay: each update shrinks the weights by this times the learning rate."""
    betas: list[Annotated[float, Field(ge=0, lt=1)]] = Field([0.9, 0.999], min_length=2, max_length=2)
    """AdamW's two decay rates. The first is also Muon's momentum.
    With a learning rate that sets itself, the default is [0.5, 0.999]."""
    max_grad_norm: float = Field(1.0, gt=0)
    """Gradient clipping: a gradient with a larger norm is scaled down to this one."""
    warmup_steps: int = Field(0, ge=0)
    """The learning rate rises linearly over this many steps."""
    decay: Literal["none", "linear", "cosine"] = "none"
    """The schedule by which the learning rate falls toward 0 after the warm-up: "none", "linear" or "cosine"."""
    updates_per_step: int = Field(1, ge=1, le=1000)
    """Optimizer updates on each batch (PPO epochs). Each uses the whole batch, and the same old logprobs."""
    replayed_rates: Annotated[list[Annotated[float, Field(ge=0)]], Field(min_length=1)] | None = None
    """With learning_rate = "auto": take these peak rates, one a step, instead of measuring. The last one then holds.
    `rl compare` sets it, to give its arms one schedule."""

    @property
    def is_elementwise(self) -> bool:
        """Tells whether the optimizer is known to treat each number by itself, so that it can work on shards."""
        return self.name in ("adamw", "sgd")


class Checkpoints(Section):
    interval: Count = 25
    """The number of steps between checkpoints. An evaluated step, the last step and a stop each get one too."""
    keep_last: CountOrAll = 3
    """How many checkpoints to keep, beside the best by eval. -1: all. 0: the newest, until the run completes."""


class Adapters(Section):
    interval: Count = 50
    """The number of steps between snapshots, which hold the weights without the optimizer's state."""
    keep_last: CountOrAll = -1
    """How many snapshots to keep. -1: all."""


class Wandb(Section):
    project: Text = "tercet"
    """The Weights & Biases project. The presence of [wandb] turns logging on."""
    name: Text | None = None
    """The W&B run's name. Unset: the run folder's name."""
    entity: Text | None = None
    """The team or user that owns the project. Unset: your default."""
