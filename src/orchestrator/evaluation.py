"""One eval: a fixed sample of an environment's examples, played by one model, assessed and saved."""

import asyncio
import logging
import random
import re
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from functools import partial

import msgspec

from orchestrator.environments import Environment, History
from orchestrator.records import rollout_rows
from orchestrator.tracking import Tracker
from orchestrator.verdict import ADVICE, Report, assess
from orchestrator.worker.protocol import Answer, AskTurn, Failed, Split
from rl_core.config import Sampling
from rl_core.events import Reporter
from rl_core.messages import Group
from rl_core.run_folder import RunFolder

Player = Callable[[str, AskTurn, History], Awaitable[Answer]]
MAX_ROLLOUTS = 512  # at once

logger = logging.getLogger(__name__)


@dataclass
class Plan:
    label: str
    environment: Environment
    split: Split
    examples: int  # -1: all
    rollouts: int  # of each
    held_out: bool = False


@dataclass
class Evaluator:
    folder: RunFolder
    seed: int
    reporter: Reporter
    tracker: Tracker | None = None

    async def run(self, plan: Plan, player: Player, sampling: Sampling, step: int, listed: bool = True) -> Report:
        """Every step gets the same examples and seeds, so that a difference is the model's."""
        loaded = plan.environment.loaded.result()
        size = loaded.sizes[plan.split]
        rows = random.Random(self.seed).sample(range(size), size if plan.examples < 0 else min(plan.examples, size))
        slots, left = asyncio.Semaphore(max(1, MAX_ROLLOUTS // plan.rollouts)), len(rows)

        async def play(row: int) -> tuple[Group, list[Failed]]:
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
        groups, failures = [group for group, _ in played], [failure for _, failed in played for failure in failed]
        for failure in failures:
            logger.error('eval of "%s": %s\n%s', plan.label, failure.error, failure.details)
        report = assess(plan.label, groups, failures, loaded.reward_range)

        name = re.sub(r"[^\w.]+", "-", plan.label).strip("-.")[-100:]
        file = self.folder.eval_rollouts / f"{name}-{plan.split}-step_{step}.jsonl"
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(msgspec.json.Encoder().encode_lines(rollout_rows(groups)))
        if listed:
            row = {"step": step, "split": plan.split} | asdict(report) | {"advice": ADVICE.get(report.cause or "")}
            row |= {"held_out": plan.held_out, "reward_range": loaded.reward_range, "sampling": sampling.model_dump()}
            with self.folder.evals.open("ab") as evals:
                evals.write(msgspec.json.encode(row | {"file": str(file.relative_to(self.folder.path))}) + b"\n")
        if self.tracker and plan.split == "eval":
            self.tracker.log_eval(step, report)
        return report
