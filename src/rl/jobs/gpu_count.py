"""Checks the number of GPUs that a config asks Slurm or Kubernetes for."""

from rl_core.config import Config
from rl_core.errors import InputError


def check_gpus(config: Config, gpus: int, key: str) -> None:
    """Before a scheduler is asked for too few."""
    serving = (config.inference.replicas or 1) * (config.inference.tensor_parallel or 1)
    if 0 < gpus < (needed := max(config.trainer.ranks or 1, serving)):
        raise InputError(f"{key} = {gpus}, but the ranks or replicas that this config states need {needed} or more.")
