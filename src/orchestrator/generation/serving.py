"""An inference server takes up new weights in one of two ways: as LoRA adapters, or by replacing the full model.

The set-up chooses one `WeightServing`, and nothing else in this package asks which it is.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rl_core.config import Sampling
from rl_core.messages import Weights
from rl_core.network.client import InferenceClient

BASE = Weights("", 0)  # the model with which the server was started


@dataclass
class ServerContents:
    """What we know of the weights on one server."""

    loaded: set[Weights] = field(default_factory=set)  # it can sample from these now
    adapters_sent: set[Weights] = field(default_factory=set)  # it may have these, even if loading seemed to fail


class WeightServing(ABC):
    """Decides which versions a server should hold, and knows how to load them and how to ask for them."""

    # The weight-sync check uses these when it fails.
    noun: str
    mismatch_advice: str

    @abstractmethod
    def versions_to_load(self, live: Sequence[Weights], pinned: Sequence[Weights]) -> list[Weights]:
        """Returns the versions that every server should hold now, oldest first."""

    @abstractmethod
    def substitute(self, asked: Weights, loaded: Collection[Weights]) -> Weights | None:
        """Returns a loaded version that may answer a request for one that is not loaded."""

    @abstractmethod
    def served_as(self, weights: Weights, base_name: str) -> str:
        """Returns the model name that a request must give. It is empty if that is the name of the weights."""

    @abstractmethod
    async def load(self, client: InferenceClient, contents: ServerContents, weights: Weights, path: Path) -> None:
        """Has the server load the weights in `path`. The caller marks them as loaded once this returns."""

    @abstractmethod
    async def unload(self, client: InferenceClient, weights: Weights) -> None:
        """Has the server let go of a version."""

    @abstractmethod
    def is_paused(self, contents: ServerContents) -> bool:
        """Tells whether the server has a good reason to sample no tokens now."""

    @abstractmethod
    async def wait_for_engine(self, client: InferenceClient, base_name: str) -> None:
        """Keeps a server that was silent from rejoining on /health alone, which stays green while vLLM hangs."""


class LoraServing(WeightServing):
    """Serves LoRA. A server holds every live version as an adapter, so a request gets the version that it asks for."""

    noun = "adapters"
    mismatch_advice = (
        "The server may not support LoRA on some layers of this model: name the others in lora.target_modules"
    )

    def versions_to_load(self, live: Sequence[Weights], pinned: Sequence[Weights]) -> list[Weights]:
        return list(live)

    def substitute(self, asked: Weights, loaded: Collection[Weights]) -> Weights | None:
        return None

    def served_as(self, weights: Weights, base_name: str) -> str:
        return base_name if weights == BASE else ""

    async def load(self, client: InferenceClient, contents: ServerContents, weights: Weights, path: Path) -> None:
        contents.adapters_sent.add(weights)
        await client.load_adapter(weights.name, path)

    async def unload(self, client: InferenceClient, weights: Weights) -> None:
        await client.unload_adapter(weights.name)

    def is_paused(self, contents: ServerContents) -> bool:
        return False

    async def wait_for_engine(self, client: InferenceClient, base_name: str) -> None:
        await client.sample(BASE, [1], Sampling(max_tokens=1), 0, served_as=base_name)


class FullModelServing(WeightServing):
    """Serves a full fine-tune. A server holds one version: the first that is pinned, or else the newest."""

    noun = "weights"
    mismatch_advice = "The server may not reload all layers of this model: use LoRA"

    def versions_to_load(self, live: Sequence[Weights], pinned: Sequence[Weights]) -> list[Weights]:
        if pinned:
            return [pinned[0]]
        return list(live[-1:])

    def substitute(self, asked: Weights, loaded: Collection[Weights]) -> Weights | None:
        for weights in loaded:
            if weights.version > asked.version:
                return weights
        return None

    def served_as(self, weights: Weights, base_name: str) -> str:
        return base_name

    async def load(self, client: InferenceClient, contents: ServerContents, weights: Weights, path: Path) -> None:
        contents.loaded.clear()
        await client.replace_weights(path)

    async def unload(self, client: InferenceClient, weights: Weights) -> None:
        """Does nothing, since only the next version can take the place of this one."""

    def is_paused(self, contents: ServerContents) -> bool:
        return not contents.loaded  # sampling pauses while the weights are replaced

    async def wait_for_engine(self, client: InferenceClient, base_name: str) -> None:
        """Does nothing, since a server that rejoins must reload its weights, and only a working engine can."""
