"""A training run's evals sample greedily, unless the config, the model or the run's past says otherwise."""

import json
from pathlib import Path
from typing import Any

from rl_core.config import Config, Sampling
from rl_core.run.history import EvalRecord

RANDOMNESS_KEYS = ("temperature", "top_p", "top_k")
GREEDY = {"temperature": 0.0, "top_p": 1.0, "top_k": 0}


def choose_eval_sampling(
    config: Config, model_dir: str, has_reasoning: bool, earlier_evals: list[EvalRecord]
) -> Sampling:
    """Returns the evals' sampling settings. `has_reasoning` says whether the model's chat template has <think>."""
    sampling = config.eval_sampling
    stated = config.eval.sampling if config.eval else None
    if stated and any(getattr(stated, key) is not None for key in RANDOMNESS_KEYS):
        return sampling
    if any(env.rollouts_per_example != 1 for env in config.eval_envs):
        return sampling  # greedy rollouts of one example would all be the same
    if any(record.sampling is None for record in earlier_evals):
        return sampling  # such rows were sampled as in training, and a change of method would pass for learning
    if has_reasoning and sampling.enable_thinking is not False:
        # The makers of Qwen3 and DeepSeek-R1 warn that greedy reasoning repeats itself without end.
        return sampling.model_copy(update=_recommended_by_model(Path(model_dir)))
    return sampling.model_copy(update=GREEDY)


def _recommended_by_model(model_dir: Path) -> dict[str, Any]:
    path = model_dir / "generation_config.json"
    generation_config = json.loads(path.read_bytes()) if path.exists() else {}
    if not generation_config.get("do_sample"):
        return {}
    return {key: generation_config[key] for key in RANDOMNESS_KEYS if generation_config.get(key) is not None}
