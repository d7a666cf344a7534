"""The [eval] table and its inner tables say what is evaluated during a run, and how often."""

from pydantic import Field

from rl_core.config.rollouts import Env
from rl_core.config.section import Count, CountOrAll, Section, Texts


class EvalSampling(Section):
    max_tokens: Count | None = None
    """Replaces sampling.max_tokens in evals."""
    temperature: float | None = Field(None, ge=0, le=2)
    """Replaces sampling.temperature in evals. Unset: 0 (greedy) during training, except as in docs/guides/evals.md."""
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
    """The number of steps between evals."""
    num_examples: CountOrAll = 200
    """The number of examples in an eval. -1: all. 0: no evals, and no baseline."""
    rollouts_per_example: Count = 1
    """The number of rollouts of each example in an eval."""
    eval_base_model: bool = True
    """Evaluate the model before training, and say from that baseline whether RL can learn."""
    patience: Count | None = None
    """Early stopping: stop when this many evals in a row set no new best, in any environment. Unset: never."""
    sampling: EvalSampling | None = None
    env: list[EvalEnv] = []
