"""A runner gives the worker one interface to either kind of environment: a classic one, or a v1 taskset."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from orchestrator.worker.fingerprints import ExampleText
from orchestrator.worker.protocol import CallModel, Json, Outcome, Split

Warn = Callable[[str], None]


class EnvRunner(Protocol):
    """Lists an environment's examples, and rolls out and scores a group for one of them."""

    stated_range: Sequence[float] | None  # the environment's own `reward_range`, if it has one
    weights_range: tuple[float, float]  # the lowest and the highest reward, if each function scores from 0 to 1
    eval_note: str  # a line to show when the environment is only evaluated
    parses_thinking: bool  # whether its parser needs the thinking block in a reply's content

    def examples(self, split: Split) -> Any:
        """Returns a split's examples, which can be counted and indexed. If it has none, the result is false."""

    def texts(self, examples: Any) -> Iterator[ExampleText]:
        """Yields each example as text, for the fingerprints."""

    def example_id(self, example: Any, row: int) -> int:
        """Returns the number under which the run records an example."""

    def answer(self, example: Any) -> Any:
        """Returns an example's reference answer, or None."""

    def info(self, example: Any) -> Json:
        """Returns what an example holds beside its prompt."""

    def serving(self) -> AbstractAsyncContextManager[None]:
        """Returns the context within which groups can run."""

    async def run_group(self, example: Any, model_calls: Sequence[CallModel], warn: Warn) -> list[Outcome]:
        """Runs one rollout for each function in `model_calls`, and returns their outcomes in that order."""
