"""The worker's loop. Its argument is the descriptor of its socket to the orchestrator."""

import asyncio
import faulthandler
import gc
import logging
import random
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from functools import cache, partial
from itertools import count
from typing import Any

from orchestrator.worker import protocol
from orchestrator.worker.blame import describe
from orchestrator.worker.loading import Built, explain, load_environment, load_examples
from orchestrator.worker.protocol import Cancel, GroupDone, Json, Notice, Ping, Reply, RunGroup, TurnRequest
from rl_core.stacks import print_stacks_on_request

ASKERS = ("system", "user")  # the roles in which a prompt may ask for a thinking block


def main() -> None:
    faulthandler.register(signal.SIGUSR1)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    end = socket.socket(fileno=int(sys.argv[1]))
    end.set_inheritable(False)
    load = protocol.decode(end.makefile("rb").readline())
    random.seed(load.seed)  # for environments that generate their examples

    def caveat(text: str) -> None:
        end.sendall(protocol.encode(Notice("caveat", text)))

    def stage(text: str) -> None:
        end.sendall(protocol.encode(Notice("stage", text)))

    gc.set_threshold(50_000)  # searching for garbage after every 700 objects slows the imports by a quarter
    try:
        built = load_environment(load, caveat, stage)  # on the main thread: verifiers installs signal handlers
        examples, loaded = load_examples(built, load, caveat)
    except Exception as error:
        traceback.print_exc()
        end.sendall(protocol.encode(Notice("refusal", explain(error))))
        sys.exit(2)
    asyncio.run(serve(built, examples, loaded, end))


async def serve(built: Built, examples: dict[str, Any], loaded: protocol.Loaded, end: socket.socket) -> None:
    print_stacks_on_request()
    environment = built.environment
    reader, writer = await protocol.streams(end)
    answers: dict[int, asyncio.Future[Reply]] = {}
    groups: dict[int, asyncio.Task[None]] = {}
    calls = count()

    def send(message: Any) -> None:
        writer.write(protocol.encode(message))

    warn: Callable[[str], None] = cache(lambda text: send(Notice("warning", text)))

    async def ask(group: int, rollout: int, messages: list[Json], tools: list[Json]) -> Reply:
        call = next(calls)
        answers[call] = asyncio.Future()
        asks_for_thinking = any("<think>" in str(each.get("content")) for each in messages if each["role"] in ASKERS)
        send(TurnRequest(call, group, rollout, messages, tools, built.looks_for_thinking or asks_for_thinking))
        try:
            return await answers[call]
        finally:
            del answers[call]

    async def run(order: RunGroup) -> None:
        example = examples[order.split][order.row]
        asks = [partial(ask, order.group, rollout) for rollout in order.rollouts]
        try:
            outcomes = await environment.run_group(example, asks, warn)
        except asyncio.CancelledError as error:
            if groups[order.group].cancelling():
                raise
            outcomes = [describe("the environment", error)] * len(asks)  # it awaited a task that it had cancelled
        finally:
            del groups[order.group]
        answer = environment.answer(example)
        text = "" if answer is None else str(answer)
        send(GroupDone(order.group, environment.example_id(example, order.row), outcomes, text))

    async with environment.serving(), asyncio.TaskGroup() as tasks:
        send(loaded)
        async for line in reader:
            match message := protocol.decode(line):
                case RunGroup():
                    groups[message.group] = tasks.create_task(run(message))
                case Cancel() if message.group in groups:
                    groups[message.group].cancel()
                case Ping():
                    send(message)
                case Reply() if message.call in answers and not answers[message.call].done():
                    answers[message.call].set_result(message)
        for task in groups.values():
            task.cancel()


if __name__ == "__main__":
    main()
