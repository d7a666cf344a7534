"""The settings of a run, and how they are read."""

from rl_core.config.schema import Buffer, Config, Env, Lora, Optimizer, Sampling, Wandb

__all__ = ["Buffer", "Config", "Env", "Lora", "Optimizer", "Sampling", "Wandb"]
