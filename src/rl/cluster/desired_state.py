"""Defines what the orchestrator's machine wants the other machines to run. It is that machine's heartbeat."""

from msgspec import field

from rl_core.launch import Launch
from rl_core.network.heartbeat import Heartbeat

LEADER = "leader"  # the name of the desired state's file in `cluster/`
ARRIVAL = "arrival"  # the name of the heartbeat that comes before it, while the model is downloaded


class DesiredState(Heartbeat):
    """Each follower compares this with what it runs, and starts or stops its services to match."""

    boot_id: str  # new with each start of the orchestrator's machine
    key_digest: str
    launch: Launch | None = None
    train: bool = False  # whether the trainer of `launch.attempt` is to run
    suspects: dict[str, int] = field(default_factory=dict)  # how often each server has seemed stuck
    outcome: int | None = None  # the exit status, once the run has ended
