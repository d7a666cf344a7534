"""The orchestrator's end of an environment: it starts the worker, sends it groups, and answers its model calls."""

import asyncio
import subprocess
import sys
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from orchestrator.worker.protocol import Answer, AskTurn, Failed, GroupDone, Loaded, RunGroup, Scored
from rl_core.errors import RunError
from rl_core.messages import Group, Rollout, Turn
from rl_core.service import Launch, describe_exit
from rl_core.transport import AsyncChannel

AnswerTurn = Callable[[AskTurn, int], Awaitable[Answer]]


@dataclass
class _Running:
    done: asyncio.Future[GroupDone] = field(default_factory=asyncio.Future)
    turns: dict[int, Turn] = field(default_factory=dict)  # by call
    asked: Counter[int] = field(default_factory=Counter)  # by rollout


class Environment:
    def __init__(self, index: int, label: str, launch: Launch) -> None:
        self.label = label
        self.examples: asyncio.Future[int] = asyncio.Future()
        self._groups: dict[int, _Running] = {}
        self._channel = AsyncChannel(launch.address(f"env-{index}"), bind=True)
        self._log = launch.folder.log(f"env-{index}")
        with self._log.open("ab") as log:
            command = [sys.executable, "-P", "-m", "orchestrator.worker", str(launch.file), str(index)]
            self._process = subprocess.Popen(command, stdout=log, stderr=log)

    async def serve(self, answer_turn: AnswerTurn) -> None:
        """Runs until cancelled, or raises when the worker dies."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch())
            while True:
                match message := await self._channel.receive(Loaded | AskTurn | GroupDone):
                    case Loaded():
                        self.examples.set_result(message.examples)
                    case AskTurn():
                        tasks.create_task(self._answer(message, self._groups[message.group], answer_turn))
                    case GroupDone():
                        self._groups[message.group].done.set_result(message)

    async def run_group(self, number: int, row: int, size: int) -> tuple[Group, list[Failed]]:
        running = self._groups[number] = _Running()
        await self._channel.send(RunGroup(number, row, size))
        done = await running.done
        del self._groups[number]
        rollouts = [
            Rollout(
                turns=[running.turns[call] for call in outcome.calls],
                reward=outcome.reward,
                reward_parts=outcome.reward_parts,
                truncated=outcome.truncated,
                prompt=outcome.prompt,
                completion=outcome.completion,
            )
            for outcome in done.outcomes
            if isinstance(outcome, Scored)
        ]
        failures = [outcome for outcome in done.outcomes if isinstance(outcome, Failed)]
        return Group(self.label, done.example_id, rollouts), failures

    def close(self) -> None:
        self._process.terminate()  # verifiers runs the environment's teardown on SIGTERM
        self._channel.close()

    async def _answer(self, ask: AskTurn, running: _Running, answer_turn: AnswerTurn) -> None:
        running.asked[ask.rollout] += 1
        answer = await answer_turn(ask, running.asked[ask.rollout] - 1)
        if answer.turn:
            running.turns[ask.call] = answer.turn
        await self._channel.send(answer)

    async def _watch(self) -> None:
        while (status := self._process.poll()) is None:
            await asyncio.sleep(0.2)
        raise RunError(f'the worker of env "{self.label}" {describe_exit(status, self._log)}')
