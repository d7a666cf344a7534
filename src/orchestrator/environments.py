"""The orchestrator's end of an environment: it sends the worker groups, and answers its model calls.

A worker that dies or hangs is replaced, and its groups are played again.
"""

import asyncio
import signal
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from orchestrator.worker.protocol import (
    Answer,
    AskTurn,
    Cancel,
    Failed,
    GroupDone,
    Load,
    Loaded,
    Notice,
    Ping,
    RunGroup,
    Scored,
    Split,
)
from orchestrator.worker_process import WorkerProcess
from rl_core.config import Env
from rl_core.errors import InputError, RunError
from rl_core.events import Reporter
from rl_core.messages import Group, Rollout, Turn
from rl_core.secrets import redact
from rl_core.service import describe_exit

History = list[tuple[AskTurn, Answer]]  # a rollout's turns so far
AnswerTurn = Callable[[AskTurn, History], Awaitable[Answer]]
ANSWER_LENGTH = 1000  # that is recorded: an answer may be a whole test suite
PING_SECONDS = 10


@dataclass
class _Running:
    answer_turn: AnswerTurn
    done: asyncio.Future[GroupDone | None] = field(default_factory=asyncio.Future)  # None: the worker died
    histories: dict[int, History] = field(default_factory=lambda: defaultdict(list))  # by rollout
    calls: set[asyncio.Task[None]] = field(default_factory=set)  # to the model, under way
    active: float = field(default_factory=time.monotonic)  # when the last one ended


class Environment:
    def __init__(self, env: Env, load: Load, log: Path, scratch: str, max_restarts: int, reporter: Reporter) -> None:
        self.label, self._env, self._load, self._log, self._reporter = env.label, env, load, log, reporter
        self._scratch, self._max_restarts = scratch, max_restarts
        self.loaded: asyncio.Future[Loaded] = asyncio.Future()
        self._groups: dict[int, _Running] = {}
        self._numbers = count()
        self._ready, self._pong = asyncio.Event(), asyncio.Event()
        self._checking: asyncio.Task[None] | None = None
        self._deaths, self._hung = 0, False  # deaths since a group last finished
        self._worker = WorkerProcess(env.python, log, scratch)

    @property
    def sampling(self) -> bool:
        """Whether its oldest group waits for the model."""
        return any(running.calls for running in list(self._groups.values())[:1])

    async def serve(self) -> None:
        """Runs until cancelled, or raises when workers keep ending."""
        while True:
            await self._worker.connect()
            self._worker.send(self._load)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._listen(tasks))
                status = await self._worker.ended()
                self._ready.clear()
                for running in self._groups.values():
                    running.done.set_result(None)
                self._groups.clear()
            how = f"hung. Its stacks are in {self._log}" if self._hung else describe_exit(status, self._log)
            self._deaths, self._hung, text = self._deaths + 1, False, f'the worker of env "{self.label}" {how}'
            if self._deaths > self._max_restarts or (status >= 0 and not self.loaded.done()):
                raise RunError(text)
            self._reporter.write("warning", f"{text}\nIt is restarted, and its groups are played again.")
            self._worker = WorkerProcess(self._env.python, self._log, self._scratch)

    async def run_group(self, split: Split, row: int, size: int, answer_turn: AnswerTurn) -> tuple[Group, list[Failed]]:
        error = "its worker died or hung each time that the group was played"
        for _ in range(max(self._max_restarts, 1)):  # so that one fatal example does not end the run
            await self._ready.wait()
            number = next(self._numbers)
            running = self._groups[number] = _Running(answer_turn)
            self._worker.send(RunGroup(number, split, row, size))
            try:
                late = await self._wait(running)
            finally:
                for call in running.calls:
                    call.cancel()
                if self._groups.pop(number, None):
                    self._worker.send(Cancel(number))
            if late:
                error = late
                break
            if done := running.done.result():
                return self._collect(done, running)
        return Group(self.label, row, []), [Failed(error)] * size

    def close(self) -> None:
        self._worker.signal(signal.SIGTERM)  # verifiers runs the environment's teardown on that

    async def _listen(self, tasks: asyncio.TaskGroup) -> None:
        async for message in self._worker.messages():
            match message:
                case AskTurn() if running := self._groups.get(message.group):
                    running.calls.add(call := tasks.create_task(self._answer(message, running)))
                    call.add_done_callback(running.calls.discard)
                case GroupDone() if message.group in self._groups:
                    self._groups.pop(message.group).done.set_result(message)
                    self._deaths = 0
                case Ping():
                    self._pong.set()
                case Loaded():
                    if not self.loaded.done():
                        self.loaded.set_result(message)
                    elif message.sizes != self.loaded.result().sizes:
                        raise RunError(f'env "{self.label}" has another number of examples after its restart.')
                    self._ready.set()
                case Notice("refusal", text) if not self.loaded.done():
                    raise InputError(f'env "{self.label}": {text}\nThe traceback is in {self._log}')
                case Notice("warning", text):
                    self._reporter.write("warning", f'env "{self.label}": {text}')
                case Notice("caveat", text) if not self.loaded.done():
                    self._reporter.write("caveat", f'env "{self.label}": {text}')

    async def _answer(self, ask: AskTurn, running: _Running) -> None:
        history = running.histories[ask.rollout]
        answer = await running.answer_turn(ask, history)
        running.active = time.monotonic()
        if not answer.error:
            history.append((ask, answer))
        self._worker.send(answer)

    async def _wait(self, running: _Running) -> str:
        """Returns why the group is given up, or "" once it is done."""
        timeout, limit, began = self._env.timeout, self._env.time_limit, time.monotonic()
        while not running.done.done():
            now = time.monotonic()
            silence_left, time_left = timeout - (0 if running.calls else now - running.active), began + limit - now
            if time_left <= 0:
                return f"the group took more than {limit:g} s. If that is normal, raise its time_limit"
            if silence_left <= 0:
                if not self._checking or self._checking.done():
                    self._checking = asyncio.create_task(self._kill_if_hung())
                await asyncio.shield(self._checking)
                if not running.done.done():
                    return (
                        f"the environment was silent for {timeout:g} s. If that is normal, raise its timeout. "
                        f"Its stacks are in {self._log}"
                    )
            else:
                await asyncio.wait([running.done], timeout=min(silence_left, time_left))
        return ""

    async def _kill_if_hung(self) -> None:
        """Tells one stuck group from a worker that is stuck as a whole."""
        worker = self._worker
        self._pong.clear()
        worker.signal(signal.SIGUSR1)
        worker.send(Ping())
        try:
            await asyncio.wait_for(self._pong.wait(), min(PING_SECONDS, self._env.timeout))
        except TimeoutError:
            if worker is self._worker:
                self._hung = True
                worker.signal(signal.SIGKILL)
                await asyncio.gather(*(running.done for running in self._groups.values()))

    def _collect(self, done: GroupDone, running: _Running) -> tuple[Group, list[Failed]]:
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
                prompt=redact(outcome.prompt),
                completion=redact(outcome.completion),
            )
            for outcome in done.outcomes
            if isinstance(outcome, Scored)
        ]
        failures = [
            Failed(redact(outcome.error), redact(outcome.details), outcome.in_reward)
            for outcome in done.outcomes
            if isinstance(outcome, Failed)
        ]
        return Group(self.label, done.example_id, rollouts, answer=redact(done.answer)[:ANSWER_LENGTH]), failures
