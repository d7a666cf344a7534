"""This module runs one eval: it rolls out a fixed sample of an environment's examples, and saves the results."""

import asyncio
import logging
import re
import zlib
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import msgspec

from orchestrator.envs.scores import Exchanges, GroupOutcome
from orchestrator.evals.plan import EvalPlan
from orchestrator.metrics.env_facts import EnvFacts
from orchestrator.metrics.rollout_files import write_rollouts
from orchestrator.metrics.verdict import EvalReport, assess
from orchestrator.metrics.wandb_logger import WandbLogger
from orchestrator.worker.protocol import Reply, TurnRequest
from rl_core.config import Sampling
from rl_core.events import Reporter
from rl_core.messages import Group
from rl_core.run.folder import RunFolder

GenerateTurn = Callable[[str, TurnRequest, Exchanges], Awaitable[Reply]]  # its first argument names the group
MAX_CONCURRENT_ROLLOUTS = 512
MAX_LABEL_LENGTH = 100  # in a file's name

logger = logging.getLogger(__name__)


@dataclass
class Evaluator:
    """Runs every kind of eval: the baseline, the dry run, the periodic ones and those of `rl eval`."""

    folder: RunFolder
    seed: int
    reporter: Reporter
    wandb: WandbLogger | None = None

    async def run(self, plan: EvalPlan, generate_turn: GenerateTurn, sampling: Sampling, step: int) -> EvalReport:
        """Runs an eval and records it.

        Every step gets the same examples and seeds, so that a difference is the model's.
        """
        return self.record(plan, await self.roll_out(plan, generate_turn), sampling, step)

    def record(
        self, plan: EvalPlan, outcomes: list[GroupOutcome], sampling: Sampling, step: int, in_history: bool = True
    ) -> EvalReport:
        """Saves an eval's rollouts, and returns its report. With `in_history`, that gets a row in `evals.jsonl`."""
        for outcome in outcomes:
            for failure in outcome.failures:
                logger.error('eval of "%s": %s\n%s', plan.label, failure.error, failure.details)
        groups, report = judge(plan, outcomes)

        rollouts_file = self.folder.eval_rollouts / f"{_file_name(plan.label)}-{plan.split}-step_{step}.jsonl"
        rollouts_file.parent.mkdir(exist_ok=True)
        write_rollouts(rollouts_file, groups)
        if in_history:
            self._append_to_history(plan, report, sampling, step, rollouts_file)
        if self.wandb and plan.split == "eval":
            self.wandb.log_eval(step, report)
        return report

    async def roll_out(self, plan: EvalPlan, generate_turn: GenerateTurn) -> list[GroupOutcome]:
        rows = plan.rows(self.seed)
        slots = asyncio.Semaphore(max(1, MAX_CONCURRENT_ROLLOUTS // plan.rollouts_per_example))
        remaining = len(rows)

        async def run_group(row: int) -> GroupOutcome:
            nonlocal remaining
            answer_turn = partial(generate_turn, f"eval/{row}")
            async with slots:
                outcome = await plan.environment.run_group(plan.split, row, plan.rollouts_per_example, answer_turn)
            remaining -= 1
            self.reporter.progress(f'evaluating "{plan.label}": waiting for {remaining} of {len(rows)} examples')
            return outcome

        self.reporter.status(f'evaluating "{plan.label}": waiting for {len(rows)} examples')
        return await asyncio.gather(*map(run_group, rows))

    def _append_to_history(
        self, plan: EvalPlan, report: EvalReport, sampling: Sampling, step: int, rollouts_file: Path
    ) -> None:
        row = {
            "step": step,
            "split": plan.split,
            **asdict(report),
            "held_out": plan.held_out,
            "fingerprint": plan.fingerprint(sampling, self.seed),
            "sampling": sampling.model_dump(),
            "file": str(rollouts_file.relative_to(self.folder.path)),
        }
        with self.folder.evals.open("ab") as file:
            file.write(msgspec.json.encode(row) + b"\n")


def judge(plan: EvalPlan, outcomes: list[GroupOutcome]) -> tuple[list[Group], EvalReport]:
    """Returns an eval's scored groups, and the report on them."""
    groups = plan.environment.scale.score(outcomes)
    failures = [failure for outcome in outcomes for failure in outcome.failures]
    return groups, assess(plan.label, groups, failures, EnvFacts.of(plan.environment))


def _file_name(label: str) -> str:
    """A label that had to be changed gets its hash, so that two environments never share a file."""
    name = re.sub(r"[^\w.]+", "-", label).strip("-.")[-MAX_LABEL_LENGTH:]
    return name if name == label else f"{name}-{zlib.crc32(label.encode()):08x}"
