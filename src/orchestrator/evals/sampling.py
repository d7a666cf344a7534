"""How a training run's evals sample: greedily, unless the config, the model or the run's past says otherwise."""

import json
from pathlib import Path
from typing import Any

from rl_core.config import Config, Sampling
from rl_core.run.history import EvalRecord

RANDOMNESS = ("temperature", "top_p", "top_k")


def choose_eval_sampling(config: Config, model_dir: str, thinks: bool, earlier: list[EvalRecord]) -> Sampling:
    """`thinks` says whether the model's chat template has reasoning. `earlier` are the run's evals so far."""
    sampling = config.eval_sampling
    stated = config.eval.sampling if config.eval else None
    if stated and any(getattr(stated, key) is not None for key in RANDOMNESS):
        return sampling
    if any(env.rollouts_per_example != 1 for env in config.eval_envs):
        return sampling  # greedy rollouts of one example would all be the same
    if any(record.sampling is None for record in earlier):
        return sampling  # such rows were sampled as in training, and a change of method would pass for learning
    if thinks and sampling.enable_thinking is not False:
        # The makers of Qwen3 and DeepSeek-R1 warn that greedy reasoning repeats itself without end.
        return sampling.model_copy(update=_recommended(Path(model_dir)))
    return sampling.model_copy(update={"temperature": 0.0, "top_p": 1.0, "top_k": 0})


def _recommended(model_dir: Path) -> dict[str, Any]:
    path = model_dir / "generation_config.json"
    stored = json.loads(path.read_bytes()) if path.exists() else {}
    return {key: stored[key] for key in RANDOMNESS if stored.get("do_sample") and stored.get(key) is not None}
