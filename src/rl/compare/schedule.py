"""Gives the arms of a comparison one schedule of learning rates.

A rate that sets itself would react to each arm, so a difference between two arms could be one between their rates.
So in each seed only the first arm with `learning_rate = "auto"` sets its rates. The later ones replay them.
"""

from rl.compare.runs import FinishedRun
from rl_core.config import Config
from rl_core.run import history


def with_shared_schedule(config: Config, earlier_runs: list[FinishedRun]) -> Config:
    """Returns the config with the rates of the first earlier run that has set its own, if there is one."""
    if config.learning_rate != "auto" or config.optimizer.replayed_rates:
        return config
    for run in earlier_runs:
        if run.seed != config.seed:
            continue
        rates = [row["peak_learning_rate"] for row in history.steps(run.folder) if "peak_learning_rate" in row]
        if rates:
            optimizer = config.optimizer.model_copy(update={"replayed_rates": rates})
            return config.model_copy(update={"optimizer": optimizer})
    return config
