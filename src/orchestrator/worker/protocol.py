"""What the orchestrator and an environment's worker say to each other.

worker:        Loaded,           AskTurn, ...,          GroupDone
orchestrator:          RunGroup,          Answer, ...
"""

from msgspec import Struct

from rl_core.messages import ChatMessage, Turn


class Loaded(Struct, tag=True):
    examples: int


class RunGroup(Struct, tag=True):
    group: int
    row: int
    size: int


class AskTurn(Struct, tag=True):
    call: int
    group: int
    rollout: int
    messages: list[ChatMessage]


class Answer(Struct, tag=True):
    """A sampled turn and its text; or why there is none."""

    call: int
    turn: Turn | None = None
    text: str = ""
    error: str = ""
    too_long: bool = False


class Scored(Struct, tag=True):
    reward: float
    reward_parts: dict[str, float]
    truncated: bool
    prompt: list[ChatMessage]
    completion: list[ChatMessage]
    calls: list[int]  # the answers that the environment kept as this rollout's turns


class Failed(Struct, tag=True):
    error: str  # one line
    details: str = ""  # a traceback


class GroupDone(Struct, tag=True):
    group: int
    example_id: int
    outcomes: list[Scored | Failed]
