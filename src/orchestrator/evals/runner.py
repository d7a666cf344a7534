"""One eval: a fixed sample of an environment's examples, played by one model, assessed and saved."""

import asyncio
import logging
import random
import re
import zlib
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from functools import partial

import msgspec

from orchestrator.envs.client import EnvClient
from orchestrator.envs.scores import Exchanges, GroupOutcome
from orchestrator.metrics.records import rollout_rows
from orchestrator.metrics.verdict import ADVICE, EvalReport, assess
from orchestrator.metrics.wandb_logger import WandbLogger
from orchestrator.worker.protocol import Reply, Split, TurnRequest
from rl_core.config import Sampling
from rl_core.events import Reporter
from rl_core.run.folder import RunFolder
from rl_core.secrets import by_name

GenerateTurn = Callable[[str, TurnRequest, Exchanges], Awaitable[Reply]]
MAX_ROLLOUTS = 512  # at once

logger = logging.getLogger(__name__)


@dataclass
class EvalPlan:
    label: str
    environment: EnvClient
    split: Split
    examples: int  # -1: all
    rollouts: int  # of each
    held_out: bool = False
    skipped_rows: frozenset[int] = frozenset()  # eval examples that are trained on too

    def fingerprint(self, sampling: Sampling, seed: int) -> str:
        """Two evals are the same test only if this is equal. Its parts are the source, examples and settings."""
        fingerprints = self.environment.loaded.result().fingerprints
        settings = [by_name(self.environment.args), self._count(), self.rollouts, sampling.model_dump(), seed]
        digest = zlib.crc32(msgspec.json.encode(settings, order="sorted"))
        return f"{fingerprints['source']}-{fingerprints[self.split]}-{digest:08x}"

    def rows(self, seed: int) -> list[int]:
        size = self.environment.loaded.result().sizes[self.split]
        return random.Random(seed).sample([row for row in range(size) if row not in self.skipped_rows], self._count())

    def _count(self) -> int:
        usable = self.environment.loaded.result().sizes[self.split] - len(self.skipped_rows)
        return usable if self.examples < 0 else min(self.examples, usable)


@dataclass
class Evaluator:
    folder: RunFolder
    seed: int
    reporter: Reporter
    tracker: WandbLogger | None = None

    async def run(
        self, plan: EvalPlan, player: GenerateTurn, sampling: Sampling, step: int, listed: bool = True
    ) -> EvalReport:
        """Every step gets the same examples and seeds, so that a difference is the model's."""
        rows = plan.rows(self.seed)
        slots, left = asyncio.Semaphore(max(1, MAX_ROLLOUTS // plan.rollouts)), len(rows)

        async def play(row: int) -> GroupOutcome:
            nonlocal left
            async with slots:
                played = await plan.environment.run_group(
                    plan.split, row, plan.rollouts, partial(player, f"eval/{row}")
                )
            left -= 1
            self.reporter.progress(f'evaluating "{plan.label}": waiting for {left} of {len(rows)} examples')
            return played

        self.reporter.status(f'evaluating "{plan.label}": waiting for {len(rows)} examples')
        played = await asyncio.gather(*map(play, rows))
        scale = plan.environment.scale
        groups, failures = scale.score(played), [failure for each in played for failure in each.failures]
        for failure in failures:
            logger.error('eval of "%s": %s\n%s', plan.label, failure.error, failure.details)
        report = assess(plan.label, groups, failures, scale.is_certain)

        file = self.folder.eval_rollouts / f"{_file_name(plan.label)}-{plan.split}-step_{step}.jsonl"
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(msgspec.json.Encoder().encode_lines(rollout_rows(groups)))
        if listed:
            row = {"step": step, "split": plan.split} | asdict(report) | {"advice": ADVICE.get(report.cause or "")}
            row |= {
                "held_out": plan.held_out,
                "fingerprint": plan.fingerprint(sampling, self.seed),
                "sampling": sampling.model_dump(),
            }
            with self.folder.evals.open("ab") as evals:
                evals.write(msgspec.json.encode(row | {"file": str(file.relative_to(self.folder.path))}) + b"\n")
        if self.tracker and plan.split == "eval":
            self.tracker.log_eval(step, report)
        return report


def _file_name(label: str) -> str:
    """A label that had to be changed gets its hash, so that two environments never share a file."""
    name = re.sub(r"[^\w.]+", "-", label).strip("-.")[-100:]
    return name if name == label else f"{name}-{zlib.crc32(label.encode()):08x}"
