"""A run's evals: the baseline before it, and rounds that each hold one version while training goes on."""

import asyncio
from contextlib import ExitStack
from dataclasses import replace

import msgspec

from orchestrator.envs.pool import EnvPool
from orchestrator.evals.runner import EvalPlan, Evaluator
from orchestrator.evals.sampling import choose_eval_sampling
from orchestrator.generation.sampler import Sampler
from orchestrator.generation.versions import Versions
from orchestrator.metrics.verdict import EvalReport
from rl_core.config import Config
from rl_core.config.schema import Eval
from rl_core.errors import RunError
from rl_core.events import Subject
from rl_core.messages import Weights
from rl_core.run import history

BASELINE_GROUPS = (8, 16)  # a batch's worth, within these bounds
DRY_RUN_GROUPS = 4


def planned(workers: EnvPool) -> list[tuple[int, EvalPlan]]:
    """Each eval, with the steps between its rounds."""
    found = []
    for each in workers.evaluated:
        env = each.settings
        examples, rollouts = env.num_examples or -1, env.rollouts_per_example or 1
        plan = EvalPlan(env.label, each.environment, each.split, examples, rollouts, each.held_out, each.skipped_rows)
        found.append((env.interval or 1, plan))
    return found


class PeriodicEvals:
    def __init__(
        self,
        config: Config,
        workers: EnvPool,
        sampler: Sampler,
        versions: Versions,
        evaluator: Evaluator,
        model_dir: str,
        alone: bool,
    ) -> None:
        """With `alone`, training waits for each round, so that what it samples never depends on their timing."""
        self._alone = alone
        self._config, self._settings = config, config.eval or Eval()
        self._sampler, self._versions, self._evaluator = sampler, versions, evaluator
        self._plans = planned(workers)
        size = min(max(config.groups_per_batch, BASELINE_GROUPS[0]), BASELINE_GROUPS[1])
        self._baselines = [
            EvalPlan(each.label, each, "train", size, config.rollouts_per_example) for each in workers.training
        ]
        self._round: asyncio.Task[None] | None = None
        self.owed: dict[int, Weights] = {}  # versions whose round is due or under way
        earlier = history.evals(evaluator.folder)
        self._listed = {(record.env, record.step) for record in earlier}  # before the run was resumed
        self._sampling = choose_eval_sampling(config, model_dir, sampler.chat.thinks, earlier)
        self.stopped_improving = self._is_out_of_patience()

    async def baseline(self) -> None:
        """Can training learn here? So it uses training's examples, sampling and group size."""
        if self._settings.eval_base_model and self._settings.num_examples:
            evaluated = {env.label for env in self._config.eval_envs}
            for plan in self._baselines:
                report = await self._diagnose(plan, self._sampler, listed=plan.label not in evaluated)
                self._announce("baseline", report, is_fatal=report.errors == 1, subject="baseline")

    async def dry_run(self) -> None:
        for plan in [*self._baselines, *(plan for _, plan in self._plans)]:
            sampling = self._config.sampling if plan.split == "train" else self._sampling
            sampler = self._sampler.fixed(self._versions.newest, sampling)
            report = await self._diagnose(replace(plan, examples=DRY_RUN_GROUPS), sampler, listed=True)
            self._announce(f"dry run ({plan.split})", report, is_fatal=report.verdict == "broken")

    def due(self, step: int, last: bool = False) -> list[EvalPlan]:
        last = last or step == self._config.max_steps
        plans = [plan for interval, plan in self._plans if last or step % interval == 0]
        return [
            plan
            for plan in plans
            if (plan.label, step) not in self._listed and (step or self._settings.eval_base_model)
        ]

    def note(self, weights: Weights) -> None:
        if self.due(weights.version):
            self.owed[weights.version] = weights

    def keeping(self, owed: list[Weights]) -> ExitStack:
        """While this lasts their folders stay, even if their rounds end."""
        stack = ExitStack()
        for weights in owed:
            stack.enter_context(self._versions.use(weights))
        return stack

    async def start(self, tasks: asyncio.TaskGroup, last: bool = False) -> None:
        """Starts what is due on the newest version. It waits for the round before, so that rounds never pile up."""
        weights = self._versions.newest
        if due := self.due(weights.version, last):
            self.owed[weights.version] = weights
            await self._finish()
            held = ExitStack()
            held.enter_context(self._versions.pin(weights))
            self._round = tasks.create_task(self._run(due, weights, held))
            if self._alone:
                await self._finish()

    async def make_up(self, weights: Weights) -> None:
        """Runs a round that had not ended when the run was saved."""
        self._versions.add(weights)
        with self._versions.pin(weights):
            await self._run(self.due(weights.version), weights, ExitStack())
        await self._versions.drop_unused()

    async def _finish(self) -> None:
        if self._round:
            await self._round

    async def _run(self, plans: list[EvalPlan], weights: Weights, held: ExitStack) -> None:
        with held:
            sampler = self._sampler.fixed(weights, self._sampling)
            reports = await asyncio.gather(
                *(self._evaluator.run(plan, sampler.answer, sampler.sampling, weights.version) for plan in plans)
            )
        self.owed.pop(weights.version, None)
        for report in reports:
            self._evaluator.reporter.stage(f'eval of "{report.env}" at step {weights.version}: {report.figures()}')
            if report.missing or report.verdict == "broken" or report.reward is None:
                self._evaluator.reporter.warn(f'eval of "{report.env}":\n{report.diagnosis()}', f"eval {report.env}")
        self.stopped_improving = self._is_out_of_patience()

    def _is_out_of_patience(self) -> bool:
        if not (self._settings.patience and self._plans):
            return False
        for _, plan in self._plans:
            test = plan.fingerprint(self._sampling, self._config.seed)
            if history.evals_since_best(self._evaluator.folder, plan.label, test) < self._settings.patience:
                return False
        return True

    async def _diagnose(self, plan: EvalPlan, sampler: Sampler, listed: bool) -> EvalReport:
        report = await self._evaluator.run(plan, sampler.answer, sampler.sampling, 0, listed)
        with self._evaluator.folder.baselines.open("ab") as file:
            file.write(msgspec.json.encode(report) + b"\n")
        return report

    def _announce(self, title: str, report: EvalReport, is_fatal: bool, subject: Subject = "") -> None:
        text = f'{title} of "{report.env}": {report.figures()}\n{report.diagnosis()}'
        if is_fatal:
            raise RunError(text)
        self._evaluator.reporter.write("stage" if report.verdict in ("learnable", None) else "warning", text, subject)
