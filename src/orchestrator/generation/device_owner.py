"""On a device that is too small for both services, the orchestrator hands it from one to the other.

    sampling -> inference sleeps -> the trainer gets a message, and brings its model back -> it steps
    -> it offloads its model, and answers -> inference wakes -> sampling

The trainer touches the device only between a message and its answer, so it needs no other signal.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from orchestrator.generation.router import Router


class DeviceOwner:
    """Where both services are resident, there is nothing to hand over."""

    takes_turns = False

    async def give_to_trainer(self) -> None:
        pass

    async def give_to_inference(self) -> None:
        pass

    @asynccontextmanager
    async def trainers_turn(self) -> AsyncIterator[None]:
        await self.give_to_trainer()
        yield
        await self.give_to_inference()


class TurnTakingOwner(DeviceOwner):
    takes_turns = True

    def __init__(self, router: Router) -> None:
        self._router = router

    async def give_to_trainer(self) -> None:
        await self._router.sleep()

    async def give_to_inference(self) -> None:
        await self._router.wake_up()
