"""This package defines the settings of a run, and reads them from files, variables and flags.

`schema.py` has the top-level `Config`. Its tables are in `rollouts.py`, `training.py`, `algorithms.py`, `evals.py`,
`sft.py` and `hardware.py`. The docstring under each key is what `rl --help` and the config reference print.
`load.py` reads the sources (`sources.py`), translates other tools' spellings (`foreign/`), merges and validates.
"""

from rl_core.config.rollouts import Buffer, Env, Sampling
from rl_core.config.schema import Config
from rl_core.config.training import Lora, Optimizer, Wandb

__all__ = ["Buffer", "Config", "Env", "Lora", "Optimizer", "Sampling", "Wandb"]
