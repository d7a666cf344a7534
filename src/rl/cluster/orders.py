"""What the orchestrator's machine tells the others, and the thread by which each machine shows that it is alive."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec import field

from rl_core.launch import Launch
from rl_core.network.heartbeat import Heartbeat

BEAT_SECONDS = 0.5


class DesiredState(Heartbeat):
    life: str  # new with each start of the orchestrator's machine
    key_digest: str
    launch: Launch | None = None
    train: bool = False  # whether the trainer of `launch.attempt` is to run
    suspects: dict[str, int] = field(default_factory=dict)  # how often each server has seemed stuck
    outcome: int | None = None  # the exit status, once the run has ended


@contextmanager
def beating(beat: Callable[[], None]) -> Iterator[None]:
    """Also once more as the block ends."""
    ended = threading.Event()

    def repeat() -> None:
        beat()
        while not ended.wait(BEAT_SECONDS):
            beat()

    (thread := threading.Thread(target=repeat, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        beat()
