"""Checks the number of GPUs that a config asks Slurm or Kubernetes for."""

from rl_core.config import Config
from rl_core.errors import InputError


def check_gpus(config: Config, gpus: int, key: str) -> None:
    """Refuses to ask a scheduler for fewer GPUs than the config's ranks or replicas need. `key` names the setting."""
    for_inference = (config.inference.replicas or 1) * (config.inference.tensor_parallel or 1)
    needed = max(config.trainer.ranks or 1, for_inference)
    if 0 < gpus < needed:
        raise InputError(f"{key} = {gpus}, but the ranks or replicas that this config states need {needed} or more.")
