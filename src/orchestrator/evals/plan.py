"""A plan says what one eval consists of: which environment, which of its examples, and how many rollouts of each."""

import random
import zlib
from dataclasses import dataclass

import msgspec

from orchestrator.envs.client import EnvClient
from orchestrator.envs.pool import EnvPool
from orchestrator.worker.protocol import Split
from rl_core.config import Sampling
from rl_core.events import Reporter
from rl_core.secrets import by_name

ALL_EXAMPLES = -1


@dataclass
class EvalPlan:
    """Chooses an eval's examples, and tells whether two evals are the same test."""

    label: str
    environment: EnvClient
    split: Split
    examples: int  # or ALL_EXAMPLES
    rollouts_per_example: int
    held_out: bool = False
    skipped_rows: frozenset[int] = frozenset()  # eval examples that are trained on too
    interval: int = 1  # the steps from one round to the next, during training

    def rows(self, seed: int) -> list[int]:
        usable = [row for row in range(self._split_size()) if row not in self.skipped_rows]
        return random.Random(seed).sample(usable, self._example_count())

    def fingerprint(self, sampling: Sampling, seed: int) -> str:
        """Two evals are the same test only if this is equal. Its parts are the source, examples and settings."""
        fingerprints = self.environment.loaded.result().fingerprints
        env_args = by_name(self.environment.args)
        settings = [env_args, self._example_count(), self.rollouts_per_example, sampling.model_dump(), seed]
        if self.environment.system_prompt is not None:
            settings.append(self.environment.system_prompt)
        digest = zlib.crc32(msgspec.json.encode(settings, order="sorted"))
        return f"{fingerprints['source']}-{fingerprints[self.split]}-{digest:08x}"

    def announce(self, reporter: Reporter) -> None:
        """Says so if the eval takes only some of the examples that its environment was reported to have."""
        count = self._example_count()
        size = self._split_size()
        if count < size:
            reporter.stage(f'evals of "{self.label}" use {count:,} of its {size:,} {self.split} examples')

    def _split_size(self) -> int:
        return self.environment.loaded.result().sizes[self.split]

    def _example_count(self) -> int:
        usable = self._split_size() - len(self.skipped_rows)
        return usable if self.examples < 0 else min(self.examples, usable)


def eval_plans(environments: EnvPool) -> list[EvalPlan]:
    """Returns a plan for each evaluated environment."""
    return [
        EvalPlan(
            label=evaluated.settings.label,
            environment=evaluated.environment,
            split=evaluated.split,
            examples=evaluated.settings.num_examples or ALL_EXAMPLES,
            rollouts_per_example=evaluated.settings.rollouts_per_example or 1,
            held_out=evaluated.held_out,
            skipped_rows=evaluated.skipped_rows,
            interval=evaluated.settings.interval or 1,
        )
        for evaluated in environments.evaluated
    ]


def training_plans(environments: EnvPool, examples: int, rollouts_per_example: int) -> list[EvalPlan]:
    """Returns a plan for each training environment, on its training examples."""
    return [EvalPlan(env.label, env, "train", examples, rollouts_per_example) for env in environments.training]
