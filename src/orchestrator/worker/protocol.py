"""The orchestrator and an environment's worker send each other these messages, as lines of JSON.

orchestrator:  Load,          RunGroup,               Reply, ...
worker:              Loaded,            TurnRequest,             GroupDone

Chat messages and tools are in the form of OpenAI's chat API.
On the socket, a TurnRequest and a Reply are packed, so that they do not repeat earlier turns: see deltas.py.
"""

import asyncio
import json
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal

Json = dict[str, Any]
Split = Literal["train", "eval"]
Blame = Literal["model", "outage", "credentials"]  # who is to blame for a failure: see blame.py

TYPE_KEY = "tercet_kind"  # of a JSON object that stands for one of the classes below
MAX_LINE_BYTES = 2**31


@dataclass
class Load:
    """Tells a new worker which environment to load. Most fields are keys of its [[env]] entry."""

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
    eval_is_optional: bool = False  # whether to load an eval split if there is one, and else go on without
    images_dir: str = ""  # where the images of its messages are stored
    sees_images: bool = False  # whether the model does, so that a table's column of them is of use


@dataclass
class Loaded:
    """Describes the environment that a worker has loaded."""

    sizes: dict[str, int]  # the number of examples, by split
    reward_range: list[float]  # the lowest and the highest reward
    range_is_stated: bool  # by the environment. Otherwise it follows from the weights of all its functions
    fingerprints: dict[str, str]  # of "source", and of each split
    hashes: dict[str, str]  # by split: a hash of each example, end to end in hexadecimal
    lacks_eval: bool  # whether its training examples stand in for an eval split


@dataclass
class Notice:
    """Carries a text for the user. A refusal says why the environment did not load, or cannot go on."""

    kind: Literal["stage", "warning", "caveat", "refusal"]
    text: str


@dataclass
class RunGroup:
    """Asks the worker to roll out and score one example."""

    group: int  # a number that the orchestrator never uses again
    split: Split
    row: int
    rollouts: list[int]  # their numbers within the group
    with_info: bool = False  # whether GroupDone is to have the example's info, which may be large


@dataclass
class Cancel:
    """Tells the worker that nobody waits for this group any more."""

    group: int


@dataclass
class Ping:
    """A worker whose event loop still turns sends this back."""


@dataclass
class TurnRequest:
    """Asks the model for one turn of a rollout."""

    call: int  # a number that the Reply repeats
    group: int
    rollout: int
    messages: list[Json]
    tools: list[Json] = field(default_factory=list)
    keeps_thinking: bool = False  # whether the environment looks for the thinking block in the reply's content


@dataclass
class Reply:
    """Holds the model's message and its tokens, or else the reason why there is none."""

    call: int
    message: Json = field(default_factory=dict)
    finish_reason: Literal["stop", "length"] = "stop"
    prompt_ids: list[int] = field(default_factory=list)
    sampled_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    version: int = 0
    error: str = ""
    blame: Blame = "model"  # for the error
    too_long: bool = False  # whether the error is that the prompt leaves no room for a reply
    environment_spans: list[tuple[int, int, bool]] = field(default_factory=list)  # as EnvironmentSpan's fields


@dataclass
class Delta:
    """Stands for a list that begins as an earlier list of the same rollout does."""

    base: int  # which of the lists that both ends remember
    shared: int  # how many items to take from its start
    added: list[Any]  # the items that follow those


@dataclass
class PackedRequest:
    """Carries a TurnRequest over the socket."""

    call: int
    group: int
    rollout: int
    chat: Delta  # of the list of tools, followed by the messages
    keeps_thinking: bool


@dataclass
class PackedReply:
    """Carries a Reply over the socket."""

    group: int
    rollout: int
    reply: Reply  # without its ids
    ids: Delta  # of the prompt's ids, followed by the sampled ids
    prompt_length: int


CallModel = Callable[[list[Json], list[Json]], Awaitable[Reply]]  # takes one rollout's messages and tools


@dataclass
class Failure:
    """Says why a rollout, or one of its reward functions, has failed."""

    error: str  # one line
    details: str = ""  # a traceback
    blame: Blame = "model"
    in_reward: bool = False  # whether it happened during scoring


@dataclass
class RewardPart:
    """Records one call of a reward function."""

    name: str
    weight: float
    value: float | None  # None if it failed, or if it does not apply to the example
    failure: Failure | None = None
    error_type: str = ""  # the name of the class of the exception that made it fail


@dataclass
class ScoredRollout:
    """Describes a rollout that has reached its end and been scored."""

    reward: float  # to which a part without a value has added nothing
    parts: list[RewardPart]  # those that have a weight
    metrics: dict[str, float]  # every function's value, by name
    truncated: bool
    prompt: list[Json]
    completion: list[Json]
    calls: list[int]  # the numbers of the model calls that the environment kept as this rollout's turns
    parsed: bool = True  # whether the environment's parser found an answer
    turn_rewards: list[float | None] = field(default_factory=list)  # one for each call, or none at all
    feedback: str = ""


Outcome = ScoredRollout | Failure  # of one rollout. After a Failure, no reward function has scored it


@dataclass
class GroupDone:
    """Answers a RunGroup, with one outcome for each of its rollouts."""

    group: int
    example_id: int
    outcomes: list[Outcome]
    answer: str = ""  # the example's reference answer
    info: Json = field(default_factory=dict)


MESSAGE_TYPES = (Load, Loaded, Notice, RunGroup, Cancel, Ping, PackedRequest, PackedReply, GroupDone)
FIELD_TYPES = (Delta, Reply, Failure, RewardPart, ScoredRollout)
TYPES_BY_NAME = {each.__name__: each for each in MESSAGE_TYPES + FIELD_TYPES}


def encode(message: Any) -> bytes:
    return json.dumps(message, default=_to_table).encode() + b"\n"


def decode(line: bytes) -> Any:
    return json.loads(line, object_hook=_from_table)


def _to_table(record: Any) -> Json:
    return {TYPE_KEY: type(record).__name__, **vars(record)}


def _from_table(table: Json) -> Any:
    if TYPE_KEY not in table:
        return table
    record_type = TYPES_BY_NAME[table.pop(TYPE_KEY)]
    return record_type(**table)


async def open_streams(connection: socket.socket) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    return await asyncio.open_connection(sock=connection, limit=MAX_LINE_BYTES)
