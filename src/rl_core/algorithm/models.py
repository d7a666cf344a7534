"""Defines the models that an algorithm's `annotate` may ask. The orchestrator has real ones, and the lab made-up."""

from collections.abc import Sequence
from typing import Protocol

from rl_core.algorithm.shapes import ByTurn
from rl_core.messages import ChatMessage, Rollout


class Model(Protocol):
    async def logprobs(self, rollout: Rollout, hint: str = "") -> ByTurn:
        """Returns the model's logprob of each sampled token, at temperature 1.

        A hint is added to the last user message of the rollout's prompt. The other tokens stay as they are.
        """

    async def chat(self, messages: list[ChatMessage]) -> str:
        """Returns the model's greedy reply, without any reasoning."""


class Models(Protocol):
    @property
    def policy(self) -> Model:
        """The newest version of the model that is being trained."""

    @property
    def teacher(self) -> Model:
        """The model that [teacher] names."""

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of the policy's tokens."""

    def warn(self, text: str) -> None:
        """Shows the user a warning. One that repeats is counted instead."""
