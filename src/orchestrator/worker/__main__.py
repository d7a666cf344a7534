"""An environment's worker: it runs the groups it is sent, all at once, until the orchestrator ends it."""

import asyncio
import random
import sys
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

from orchestrator.worker.groups import run_group
from orchestrator.worker.loading import load_environment
from orchestrator.worker.protocol import Answer, AskTurn, GroupDone, Loaded, RunGroup
from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.events import Reporter
from rl_core.messages import ChatMessage
from rl_core.service import Launch, run_service
from rl_core.transport import AsyncChannel


def main(config: Config, launch: Launch, reporter: Reporter) -> None:
    index = int(sys.argv[2])
    env = config.env[index]

    def warn(text: str) -> None:
        reporter.warn(f'env "{env.label}": {text}')

    def caveat(text: str) -> None:
        reporter.write("caveat", f'env "{env.label}": {text}')

    random.seed(config.seed)  # for environments that generate their examples
    try:
        environment = load_environment(env, caveat)  # on the main thread: verifiers installs signal handlers
        dataset = environment.build_dataset()
        if not dataset:
            raise InputError("it has no training examples.")
    except InputError as error:
        raise InputError(f'env "{env.label}": {error}') from error
    except (ValueError, OSError) as error:  # how environments refuse their args and their data
        log = launch.folder.log(f"env-{index}")
        raise InputError(f'env "{env.label}": {error}\nThe traceback is in {log}') from error
    asyncio.run(serve(environment, dataset, launch.address(f"env-{index}"), config.model, warn))


async def serve(environment: Any, dataset: Any, address: str, model: str, warn: Callable[[str], None]) -> None:
    channel = AsyncChannel(address, bind=False)
    answers: dict[int, asyncio.Future[Answer]] = {}
    calls = count()

    async def ask(group: int, rollout: int, messages: list[ChatMessage]) -> Answer:
        call = next(calls)
        answer = answers[call] = asyncio.Future[Answer]()
        await channel.send(AskTurn(call, group, rollout, messages))
        return await answer

    async def run(order: RunGroup) -> None:
        example = dataset[order.row]
        asks = [partial(ask, order.group, rollout) for rollout in range(order.size)]
        outcomes = await run_group(environment, example, asks, model, warn)
        await channel.send(GroupDone(order.group, example["example_id"], outcomes))

    await channel.send(Loaded(len(dataset)))
    async with asyncio.TaskGroup() as tasks:
        while True:
            message = await channel.receive(RunGroup | Answer)
            if isinstance(message, RunGroup):
                tasks.create_task(run(message))
            elif not (answer := answers.pop(message.call)).cancelled():  # by the environment's time limit
                answer.set_result(message)


if __name__ == "__main__":
    run_service("environment", main)
