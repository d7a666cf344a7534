"""What the orchestrator's machine tells the others, and the thread by which each machine shows that it is alive."""

from msgspec import field

from rl_core.launch import Launch
from rl_core.network.heartbeat import Heartbeat


class DesiredState(Heartbeat):
    life: str  # new with each start of the orchestrator's machine
    key_digest: str
    launch: Launch | None = None
    train: bool = False  # whether the trainer of `launch.attempt` is to run
    suspects: dict[str, int] = field(default_factory=dict)  # how often each server has seemed stuck
    outcome: int | None = None  # the exit status, once the run has ended
