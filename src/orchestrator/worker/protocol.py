"""What the orchestrator and an environment's worker say to each other, as lines of JSON.

orchestrator:  Load,          RunGroup,          Answer, ...
worker:              Loaded,            AskTurn,              GroupDone

Messages and tools are in the form of OpenAI's chat API.
"""

import asyncio
import json
import math
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal

Json = dict[str, Any]
Split = Literal["train", "eval"]
Blame = Literal["model", "outage", "credentials"]  # whose doing a failure is: see blame.py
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
    timeout: float = 600
    time_limit: float = 7200
    split_rule: str = "by-row"  # how a bundled environment holds out a share of one file
    eval_is_optional: bool = False  # whether to go on without an eval split, if it has none of its own


@dataclass
class Loaded:
    sizes: dict[str, int]  # by split
    reward_range: list[float]
    range_is_stated: bool  # by the environment. Otherwise it follows from the weights of all its functions
    fingerprints: dict[str, str]  # of "source", and of each split
    hashes: dict[str, str]  # by split: a hash of each example, end to end in hexadecimal
    lacks_eval: bool  # so that its training examples stand in


@dataclass
class Notice:
    kind: Literal["stage", "warning", "caveat", "refusal"]
    text: str


@dataclass
class RunGroup:
    group: int
    split: Split
    row: int
    rollouts: list[int]  # their numbers within the group


@dataclass
class Cancel:
    group: int


@dataclass
class Ping:
    """A worker whose event loop still turns sends it back."""


@dataclass
class TurnRequest:
    call: int
    group: int
    rollout: int
    messages: list[Json]
    tools: list[Json] = field(default_factory=list)
    keeps_thinking: bool = False  # whether the environment looks for the thinking block in the reply's content


@dataclass
class Reply:
    """The model's message and its tokens; or why there is none."""

    call: int
    message: Json = field(default_factory=dict)
    finish_reason: Literal["stop", "length"] = "stop"
    prompt_ids: list[int] = field(default_factory=list)
    sampled_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    version: int = 0
    error: str = ""
    blame: Blame = "model"
    too_long: bool = False


Ask = Callable[[list[Json], list[Json]], Awaitable[Reply]]  # one rollout's way to the model: messages and tools


@dataclass
class Failure:
    error: str  # one line
    details: str = ""  # a traceback
    blame: Blame = "model"
    in_reward: bool = False


@dataclass
class Part:
    """One call of a reward function."""

    name: str
    weight: float
    value: float | None  # None if it failed, or if it does not apply to the example
    failure: Failure | None = None


@dataclass
class Scored:
    reward: float  # to which a part without a value has added nothing
    parts: list[Part]  # those that have a weight
    metrics: dict[str, float]  # every function's value, by name
    truncated: bool
    prompt: list[Json]
    completion: list[Json]
    calls: list[int]  # the answers that the environment kept as this rollout's turns
    parsed: bool = True


Outcome = Scored | Failure  # of one rollout. After a Failure, no reward function has scored it


def as_reward(value: Any) -> float | None:
    if value is not None and not math.isfinite(float(value)):
        raise ValueError(f"it returned {value}, not a finite number")
    return None if value is None else float(value)


@dataclass
class GroupDone:
    group: int
    example_id: int
    outcomes: list[Outcome]
    answer: str = ""


KINDS = {
    kind.__name__: kind
    for kind in (Load, Loaded, Notice, RunGroup, Cancel, Ping, TurnRequest, Reply, Failure, Part, Scored, GroupDone)
}


def encode(message: Any) -> bytes:
    return json.dumps(message, default=lambda each: {KIND: type(each).__name__, **vars(each)}).encode() + b"\n"


def decode(line: bytes) -> Any:
    return json.loads(line, object_hook=lambda table: KINDS[table.pop(KIND)](**table) if KIND in table else table)


async def streams(end: socket.socket) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    return await asyncio.open_connection(sock=end, limit=2**31)
