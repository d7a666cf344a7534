"""The orchestrator's end of an environment: it starts the worker, sends it groups, and answers its model calls."""

import asyncio
import os
import socket
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from orchestrator.worker import protocol
from orchestrator.worker.protocol import (
    Answer,
    AskTurn,
    Cancel,
    Failed,
    GroupDone,
    Load,
    Loaded,
    Notice,
    RunGroup,
    Scored,
    Split,
)
from rl_core.config import Env
from rl_core.errors import InputError, RunError
from rl_core.events import Reporter
from rl_core.messages import Group, Rollout, Turn
from rl_core.service import describe_exit

History = list[tuple[AskTurn, Answer]]  # a rollout's turns so far
AnswerTurn = Callable[[AskTurn, History], Awaitable[Answer]]
WORKER_PACKAGES = ("orchestrator", "rl_core", "rl_envs")


@dataclass
class _Running:
    answer_turn: AnswerTurn
    done: asyncio.Future[GroupDone] = field(default_factory=asyncio.Future)
    histories: dict[int, History] = field(default_factory=lambda: defaultdict(list))  # by rollout
    sampling: int = 0  # model calls under way
    active: float = field(default_factory=time.monotonic)  # when the last one ended


class Environment:
    def __init__(self, env: Env, load: Load, log: Path, scratch: str, reporter: Reporter) -> None:
        self.label, self._timeout, self._log, self._reporter = env.label, env.timeout, log, reporter
        self.loaded: asyncio.Future[Loaded] = asyncio.Future()
        self._groups: dict[int, _Running] = {}
        self._numbers = count()
        self._end, theirs = socket.socketpair()
        python = os.path.expanduser(env.python or sys.executable)
        variables = os.environ | ({"PYTHONPATH": _our_code_alone(Path(scratch, "code"))} if env.python else {})
        with log.open("ab") as output, theirs:
            command = [python, "-P", "-m", "orchestrator.worker", str(theirs.fileno())]
            self._process = subprocess.Popen(
                command, stdout=output, stderr=output, env=variables, pass_fds=[theirs.fileno()]
            )
        self._load = load

    async def serve(self) -> None:
        """Runs until cancelled, or raises when the worker ends."""
        reader, self._writer = await protocol.streams(self._end)
        self._send(self._load)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch())
            with suppress(ConnectionError):
                while (line := await reader.readline()).endswith(b"\n"):
                    match message := protocol.decode(line):
                        case AskTurn() if message.group in self._groups:
                            tasks.create_task(self._answer(message, self._groups[message.group]))
                        case GroupDone() if message.group in self._groups:
                            self._groups.pop(message.group).done.set_result(message)
                        case Loaded():
                            self.loaded.set_result(message)
                        case Notice("refusal", text):
                            raise InputError(f'env "{self.label}": {text}\nThe traceback is in {self._log}')
                        case Notice("warning" | "caveat" as kind, text):
                            self._reporter.write(kind, f'env "{self.label}": {text}')

    async def run_group(self, split: Split, row: int, size: int, answer_turn: AnswerTurn) -> tuple[Group, list[Failed]]:
        number = next(self._numbers)
        running = self._groups[number] = _Running(answer_turn)
        self._send(RunGroup(number, split, row, size))
        try:
            while not running.done.done():
                left = self._timeout - (0 if running.sampling else time.monotonic() - running.active)
                if left <= 0:
                    error = f"the environment was silent for {self._timeout:g} s. If that is normal, raise its timeout"
                    return Group(self.label, row, []), [Failed(error)] * size
                await asyncio.wait([running.done], timeout=left)
        finally:
            if self._groups.pop(number, None):
                self._send(Cancel(number))
        done = running.done.result()
        turns = {
            answer.call: Turn(
                answer.prompt_ids, answer.sampled_ids, answer.logprobs, answer.finish_reason, answer.version
            )
            for history in running.histories.values()
            for _, answer in history
        }
        rollouts = [
            Rollout(
                turns=[turns[call] for call in outcome.calls],
                reward=outcome.reward,
                reward_parts=outcome.reward_parts,
                truncated=outcome.truncated,
                parsed=outcome.parsed,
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

    def _send(self, message: Any) -> None:
        self._writer.write(protocol.encode(message))

    async def _answer(self, ask: AskTurn, running: _Running) -> None:
        history = running.histories[ask.rollout]
        running.sampling += 1
        answer = await running.answer_turn(ask, history)
        running.sampling, running.active = running.sampling - 1, time.monotonic()
        if not answer.error:
            history.append((ask, answer))
        self._send(answer)

    async def _watch(self) -> None:
        while (status := self._process.poll()) is None:
            await asyncio.sleep(0.2)
        await asyncio.sleep(0.2)  # its last message may say why
        raise RunError(f'the worker of env "{self.label}" {describe_exit(status, self._log)}')


def _our_code_alone(folder: Path) -> str:
    """A path on which another interpreter finds the worker, but none of the packages installed beside it."""
    if not folder.exists():
        folder.mkdir()
        for name in WORKER_PACKAGES:
            (folder / name).symlink_to(Path(__file__).parents[1] / name)
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
