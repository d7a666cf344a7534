"""Early stopping ends a run once every eval has gone `eval.patience` rounds without a new best score."""

from orchestrator.evals.plan import EvalPlan
from rl_core.config import Sampling
from rl_core.run import history
from rl_core.run.folder import RunFolder


class EarlyStopping:
    """Judges by the evals in the run folder, so that those from before a resume count too."""

    def __init__(
        self, patience: int | None, plans: list[EvalPlan], sampling: Sampling, seed: int, folder: RunFolder
    ) -> None:
        self._patience = patience
        self._plans = plans
        self._sampling = sampling
        self._seed = seed
        self._folder = folder
        self.is_out_of_patience = False
        self.update()

    def update(self) -> None:
        """Reads the evals again, as is needed after each round."""
        if self._patience and self._plans:
            self.is_out_of_patience = all(self._rounds_since_best(plan) >= self._patience for plan in self._plans)

    def _rounds_since_best(self, plan: EvalPlan) -> int:
        return history.evals_since_best(self._folder, plan.label, plan.fingerprint(self._sampling, self._seed))
