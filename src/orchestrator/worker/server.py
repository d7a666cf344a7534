"""The worker's loop runs the groups that the orchestrator sends, and relays their model calls to it."""

import asyncio
import json
import socket
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

from orchestrator.worker import protocol
from orchestrator.worker.blame import describe
from orchestrator.worker.deltas import TurnCodec
from orchestrator.worker.loading import LoadedEnvironment
from orchestrator.worker.protocol import (
    Cancel,
    GroupDone,
    Json,
    Loaded,
    Notice,
    PackedReply,
    Ping,
    Reply,
    RunGroup,
    ScoredRollout,
    TurnRequest,
)
from rl_core.images.store import BadImage, ImageStore
from rl_core.stacks import print_stacks_on_request


@dataclass
class _RunningGroup:
    """Holds the task that runs a group, and a codec for each of its rollouts."""

    task: asyncio.Task[None]
    codecs: dict[int, TurnCodec]  # by the rollout's number


class WorkerServer:
    """Serves one loaded environment to the orchestrator, with a task for each group."""

    def __init__(self, environment: LoadedEnvironment, examples: dict[str, Any], images: ImageStore) -> None:
        self._images = images
        self._runner = environment.runner
        self._looks_for_thinking = environment.looks_for_thinking
        self._examples = examples  # by split
        self._groups: dict[int, _RunningGroup] = {}  # by the group's number
        self._awaited_replies: dict[int, asyncio.Future[Reply]] = {}  # by the call's number
        self._call_numbers = count()
        self._sent_warnings: set[str] = set()

    async def serve(self, connection: socket.socket, loaded: Loaded) -> None:
        """Runs until the orchestrator closes the connection."""
        print_stacks_on_request()
        reader, self._writer = await protocol.open_streams(connection)
        async with self._runner.serving(), asyncio.TaskGroup() as tasks:
            self._send(loaded)
            async for line in reader:
                message = protocol.decode(line)
                match message:
                    case RunGroup():
                        self._start_group(message, tasks)
                    case PackedReply() if message.group in self._groups:
                        self._receive_reply(message)
                    case Cancel() if message.group in self._groups:
                        self._groups[message.group].task.cancel()
                    case Ping():
                        self._send(message)
            for group in self._groups.values():
                group.task.cancel()

    def _start_group(self, request: RunGroup, tasks: asyncio.TaskGroup) -> None:
        codecs = {rollout: TurnCodec(request.group, rollout) for rollout in request.rollouts}
        task = tasks.create_task(self._run_group(request))
        self._groups[request.group] = _RunningGroup(task, codecs)
        task.add_done_callback(lambda _: self._groups.pop(request.group))

    async def _run_group(self, request: RunGroup) -> None:
        example = self._examples[request.split][request.row]
        group = self._groups[request.group]
        model_calls = [partial(self._call_model, group.codecs[rollout]) for rollout in request.rollouts]
        try:
            outcomes = await self._runner.run_group(example, model_calls, self._warn_once)
        except asyncio.CancelledError as error:
            if group.task.cancelling():
                raise
            # Nobody cancelled the group: the environment awaited a task that it had cancelled.
            outcomes = [describe("the environment", error)] * len(request.rollouts)
        for outcome in outcomes:
            if isinstance(outcome, ScoredRollout):
                with suppress(BadImage):  # of a last message, which the model has never seen
                    outcome.prompt = self._images.with_references(outcome.prompt)
                    outcome.completion = self._images.with_references(outcome.completion)
        answer = self._runner.answer(example)
        example_id = self._runner.example_id(example, request.row)
        info = json.loads(json.dumps(self._runner.info(example), default=str)) if request.with_info else {}
        self._send(GroupDone(request.group, example_id, outcomes, "" if answer is None else str(answer), info))

    async def _call_model(self, codec: TurnCodec, messages: list[Json], tools: list[Json]) -> Reply:
        call = next(self._call_numbers)
        try:
            messages = self._images.with_references(messages)  # so that only their keys travel
        except BadImage as error:
            if not codec.has_turns:  # in a later turn, the model may have caused it
                self._send(Notice("refusal", str(error)))
            return Reply(call, error=str(error))
        keeps_thinking = self._looks_for_thinking or _asks_for_thinking(messages)
        request = TurnRequest(call, codec.group, codec.rollout, messages, tools, keeps_thinking)
        self._send(codec.pack_request(request))
        self._awaited_replies[call] = asyncio.Future()
        try:
            return await self._awaited_replies[call]
        finally:
            del self._awaited_replies[call]

    def _receive_reply(self, packed: PackedReply) -> None:
        # Even a reply that nobody awaits is unpacked, because the next one may build on it.
        codec = self._groups[packed.group].codecs[packed.rollout]
        reply = codec.unpack_reply(packed)
        awaited = self._awaited_replies.get(reply.call)
        if awaited and not awaited.done():  # or else the call was cancelled
            awaited.set_result(reply)

    def _warn_once(self, text: str) -> None:
        if text not in self._sent_warnings:
            self._sent_warnings.add(text)
            self._send(Notice("warning", text))

    def _send(self, message: Any) -> None:
        self._writer.write(protocol.encode(message))


def _asks_for_thinking(messages: list[Json]) -> bool:
    """Returns whether a system or user message spells out the thinking block's tag."""
    instructions = [message for message in messages if message["role"] in ("system", "user")]
    return any("<think>" in str(message.get("content")) for message in instructions)
