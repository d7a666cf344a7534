"""This module runs the evals during training. A round holds one version fixed.

With LoRA, training goes on beside it. In a full fine-tune a server holds only one version, so newer ones must wait.
"""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from orchestrator.evals.early_stopping import EarlyStopping
from orchestrator.evals.plan import EvalPlan
from orchestrator.evals.runner import Evaluator
from orchestrator.generation.sampler import Sampler
from orchestrator.metrics.verdict import EvalReport
from rl_core.config import Config, Sampling
from rl_core.config.evals import Eval
from rl_core.messages import Weights
from rl_core.run import history


class PeriodicEvals:
    """Knows which evals are due at each step, and runs them in rounds, one round at a time."""

    def __init__(
        self,
        config: Config,
        plans: list[EvalPlan],
        sampler: Sampler,
        sampling: Sampling,
        evaluator: Evaluator,
        early_stopping: EarlyStopping,
        blocks_training: bool,
    ) -> None:
        """With `blocks_training`, training waits for each round, so what it samples never depends on their timing."""
        self._max_steps = config.max_steps
        self._evaluates_base_model = (config.eval or Eval()).eval_base_model
        self._plans = plans
        self._sampler = sampler
        self._router = sampler.router
        self._sampling = sampling
        self._evaluator = evaluator
        self.early_stopping = early_stopping
        self._blocks_training = blocks_training

        self.pending: dict[int, Weights] = {}  # the versions whose round is due or under way
        self._round: asyncio.Task[None] | None = None
        self._done_before_resume = {(record.env, record.step) for record in history.evals(evaluator.folder)}

    def due_plans(self, step: int, is_last: bool = False) -> list[EvalPlan]:
        """Returns the evals that are due after a step. After the run's last step, all are."""
        if step == 0 and not self._evaluates_base_model:
            return []
        is_last = is_last or step == self._max_steps
        plans = [plan for plan in self._plans if is_last or step % plan.interval == 0]
        return [plan for plan in plans if (plan.label, step) not in self._done_before_resume]

    def note_version(self, weights: Weights) -> None:
        """Marks a new version as pending if it is due, since a checkpoint may come before its round can start."""
        if self.due_plans(weights.version):
            self.pending[weights.version] = weights

    async def start_if_due(self, weights: Weights, tasks: asyncio.TaskGroup, is_last: bool = False) -> None:
        """Starts a round on this version if one is due. It waits for the round before, so that they never pile up."""
        plans = self.due_plans(weights.version, is_last)
        if not plans:
            return
        self.pending[weights.version] = weights
        if self._round:
            await self._round
        # The version is pinned here and not in the task, which could start only after a newer one has replaced it.
        pin = ExitStack()
        pin.enter_context(self._router.pin(weights))
        self._round = tasks.create_task(self._run_round(plans, weights, pin))
        if self._blocks_training:
            await self._round

    async def run_interrupted(self, weights: Weights) -> None:
        """After a resume, runs a round that had not ended when the run was saved."""
        self._router.load_weights(weights)
        pin = ExitStack()
        pin.enter_context(self._router.pin(weights))
        await self._run_round(self.due_plans(weights.version), weights, pin)
        await self._router.drop_unused_weights()

    @contextmanager
    def keeping_on_disk(self, versions: list[Weights]) -> Iterator[None]:
        """Keeps the folders of these versions while the block lasts, even if their rounds end."""
        with ExitStack() as stack:
            for weights in versions:
                stack.enter_context(self._router.versions.use(weights))
            yield

    async def _run_round(self, plans: list[EvalPlan], weights: Weights, pin: ExitStack) -> None:
        """Runs these evals side by side, and then releases the pin on their version."""
        step = weights.version
        with pin:
            sampler = self._sampler.for_eval(weights, self._sampling)
            evals = [self._evaluator.run(plan, sampler.answer, self._sampling, step) for plan in plans]
            reports = await asyncio.gather(*evals)
        self.pending.pop(step, None)
        for report in reports:
            self._show(report, step)
        self.early_stopping.update()

    def _show(self, report: EvalReport, step: int) -> None:
        reporter = self._evaluator.reporter
        # Training goes on beside an eval, so that of step 0 may end after the lines of the first steps.
        title = f'eval of "{report.env}" at step {step}' + (", before training" if step == 0 else "")
        reporter.stage(f"{title}: {report.figures()}", step)
        if report.is_flawed or report.reward is None:
            reporter.warn(f"{title}:\n{report.diagnosis()}", f"eval {report.env}")
