"""What the orchestrator and an environment's worker say to each other, as lines of JSON.

orchestrator:  Load,          RunGroup,          Answer, ...
worker:              Loaded,            AskTurn,              GroupDone

Messages and tools are in the form of OpenAI's chat API.
"""

import asyncio
import json
import socket
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Self

Json = dict[str, Any]
Split = Literal["train", "eval"]
KIND = "tercet_kind"


@dataclass
class Load:
    id: str
    args: Json = field(default_factory=dict)
    version: str | None = None
    splits: list[Split] = field(default_factory=lambda: ["train"])
    seed: int = 0
    model: str = ""
    threads: bool | None = None
    hashed: bool = False  # whether to report hashes of the examples
    eval_is_optional: bool = False  # whether to go on without an eval split, if it has none of its own


@dataclass
class Loaded:
    sizes: dict[str, int]  # by split
    reward_range: list[float]
    hashes: dict[str, list[int]]  # by split, of its first examples
    lacks_eval: bool  # so that its training examples stand in


@dataclass
class Notice:
    kind: Literal["warning", "caveat", "refusal"]
    text: str


@dataclass
class RunGroup:
    group: int
    split: Split
    row: int
    size: int


@dataclass
class Cancel:
    group: int


@dataclass
class Ping:
    """A worker whose event loop still turns sends it back."""


@dataclass
class AskTurn:
    call: int
    group: int
    rollout: int
    messages: list[Json]
    tools: list[Json] = field(default_factory=list)


@dataclass
class Answer:
    """The model's message and its tokens; or why there is none."""

    call: int
    message: Json = field(default_factory=dict)
    finish_reason: Literal["stop", "length"] = "stop"
    prompt_ids: list[int] = field(default_factory=list)
    sampled_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    version: int = 0
    error: str = ""
    too_long: bool = False


Ask = Callable[[list[Json], list[Json]], Awaitable[Answer]]  # one rollout's way to the model: messages and tools


@dataclass
class Scored:
    reward: float
    reward_parts: dict[str, float]
    truncated: bool
    prompt: list[Json]
    completion: list[Json]
    calls: list[int]  # the answers that the environment kept as this rollout's turns
    parsed: bool = True


@dataclass
class Failed:
    error: str  # one line
    details: str = ""  # a traceback
    in_reward: bool = False

    @classmethod
    def of(cls, culprit: str, error: BaseException, in_reward: bool = False) -> Self:
        text = f"{culprit} raised {type(error).__name__}: {error}".splitlines()[0][:500]
        return cls(text, "".join(traceback.format_exception(error)), in_reward)


@dataclass
class GroupDone:
    group: int
    example_id: int
    outcomes: list[Scored | Failed]
    answer: str = ""


KINDS = {
    kind.__name__: kind
    for kind in (Load, Loaded, Notice, RunGroup, Cancel, Ping, AskTurn, Answer, Scored, Failed, GroupDone)
}


def encode(message: Any) -> bytes:
    return json.dumps(message, default=lambda each: {KIND: type(each).__name__, **vars(each)}).encode() + b"\n"


def decode(line: bytes) -> Any:
    return json.loads(line, object_hook=lambda table: KINDS[table.pop(KIND)](**table) if KIND in table else table)


async def streams(end: socket.socket) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    return await asyncio.open_connection(sock=end, limit=2**31)
