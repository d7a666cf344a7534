"""A diagnosis needs to know a few things about an environment that its rollouts do not show."""

from dataclasses import dataclass, field
from typing import Any, Self

from orchestrator.envs.client import EnvClient
from orchestrator.envs.scores import UNIT_RANGE, RewardScale

BARE_ANSWER_REWARDS = {"exact", "choice", "json"}  # of `dataset`. They want the answer, and no reasoning before it


@dataclass
class EnvFacts:
    """Holds the scale of an environment's rewards, and its arguments if it is the bundled `dataset`."""

    scale: RewardScale = field(default_factory=lambda: RewardScale(UNIT_RANGE, is_stated=True))
    dataset_args: dict[str, Any] | None = None  # the user of that environment has no reward function to mend

    @classmethod
    def of(cls, environment: EnvClient) -> Self:
        return cls(environment.scale, environment.args if environment.id == "dataset" else None)

    @property
    def wants_bare_answer(self) -> bool:
        """Tells whether a right reply is known to be about as long as the example's answer."""
        if self.dataset_args is None or self.dataset_args.get("answer_tag") or self.dataset_args.get("corpus_dir"):
            return False
        return bool(BARE_ANSWER_REWARDS & self.scale.weights.keys())
