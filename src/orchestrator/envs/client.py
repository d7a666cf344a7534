"""The orchestrator's end of an environment: it sends the worker groups, and answers its model calls.

A worker that dies or hangs is replaced. The rollouts that it had are then replayed one at a time, to find any whose
reply was the cause. Those fail, and the rest of each group is played again.
"""

import asyncio
import signal
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from pathlib import Path

from orchestrator.envs.process import WorkerProcess
from orchestrator.envs.scores import Exchanges, GroupOutcome, RewardScale
from orchestrator.envs.transcript import Transcript
from orchestrator.worker.protocol import (
    Cancel,
    Failure,
    GroupDone,
    Load,
    Loaded,
    Notice,
    Outcome,
    Ping,
    Reply,
    RunGroup,
    Split,
    TurnRequest,
)
from rl_core.config import Env
from rl_core.errors import InputError, RunError
from rl_core.events import Reporter
from rl_core.logs import describe_exit
from rl_core.secrets import redact_variables

AnswerTurn = Callable[[TurnRequest, Exchanges], Awaitable[Reply]]
PING_SECONDS = 10
MAX_FATAL_REPLIES = 8  # in a row. After that, the fault is hardly the model's


@dataclass
class _Running:
    transcript: Transcript
    answer_turn: AnswerTurn
    done: asyncio.Future[GroupDone | None] = field(default_factory=asyncio.Future)  # None: the worker died
    calls: set[asyncio.Task[None]] = field(default_factory=set)  # to the model, under way


class EnvClient:
    def __init__(self, env: Env, load: Load, log: Path, scratch: str, max_restarts: int, reporter: Reporter) -> None:
        self.label, self._env, self._load, self._log, self._reporter = env.label, env, load, log, reporter
        self.args = env.args
        self._scratch, self._max_restarts = scratch, max_restarts
        self.loaded: asyncio.Future[Loaded] = asyncio.Future()
        self._groups: dict[int, _Running] = {}
        self._numbers = count()
        self._ready, self._pong = asyncio.Event(), asyncio.Event()
        self._admission = asyncio.Lock()  # held to start a group, and for as long as a rollout is replayed alone
        self._deaths: Counter[str] = Counter()  # since a group last finished
        self._hung = self._is_replaying = False
        self._last_death = ""  # how the worker ended
        self._worker = WorkerProcess(env.python, log, scratch)

    @cached_property
    def scale(self) -> RewardScale:
        loaded = self.loaded.result()
        return RewardScale(loaded.reward_range, loaded.range_is_stated)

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
                watching = tasks.create_task(self._kill_if_hung())
                status = await self._worker.ended()
                watching.cancel()
                self._ready.clear()
                self._deaths["replay" if self._is_replaying else "play"] += 1
                hung = f"hung for {self._env.timeout:g} s. Its stacks are in {self._log}"
                self._last_death = hung if self._hung else describe_exit(status, self._log)
                for running in self._groups.values():
                    running.done.set_result(None)
                self._groups.clear()
            self._hung = False
            text = f'the worker of env "{self.label}" {self._last_death}'
            keeps_dying = self._deaths["play"] > self._max_restarts or self._deaths["replay"] > MAX_FATAL_REPLIES
            if keeps_dying or (status >= 0 and not self.loaded.done()):
                raise RunError(text)
            self._reporter.write("warning", f"{text}\nIt is restarted, and its groups are played again.")
            self._worker = WorkerProcess(self._env.python, self._log, self._scratch)

    async def run_group(self, split: Split, row: int, size: int, answer_turn: AnswerTurn) -> GroupOutcome:
        transcript, outcomes, done = Transcript(), dict[int, Outcome](), None
        while remaining := [rollout for rollout in range(size) if rollout not in outcomes]:
            async with self._admission:
                number, running = await self._start(split, row, remaining, transcript, answer_turn)
            if done := await self._finish(number, running):
                outcomes |= dict(zip(remaining, done.outcomes, strict=True))
            else:
                outcomes |= await self._find_fatal(split, row, remaining, transcript)
        played = GroupOutcome(
            self.label,
            done.example_id if done else row,
            done.answer if done else "",
            [outcomes[rollout] for rollout in range(size)],
            [transcript.histories[rollout] for rollout in range(size)],
        )
        for failure in played.failures:
            if failure.blame == "credentials":
                raise RunError(
                    f'env "{self.label}": a service refused its credentials. Check its key.\n'
                    f"{failure.error}\n{failure.details}".strip()
                )
        return played

    def close(self) -> None:
        self._worker.signal(signal.SIGTERM)  # verifiers runs the environment's teardown on that

    async def _find_fatal(
        self, split: Split, row: int, rollouts: list[int], transcript: Transcript
    ) -> dict[int, Failure]:
        """Replays each rollout alone, as far as it had come, and returns those that end the worker again."""

        async def no_new_turn(ask: TurnRequest, history: Exchanges) -> Reply:
            return Reply(ask.call, error="the replay ends here")

        fatal = {}
        for rollout in filter(transcript.has_turns, rollouts):
            async with self._admission:
                if others := [running.done for running in self._groups.values()]:
                    await asyncio.wait(others)
                started = await self._start(split, row, [rollout], transcript, no_new_turn)
                self._is_replaying = True
                try:
                    survived = await self._finish(*started)
                finally:
                    self._is_replaying = False
            if not survived:
                how = self._last_death.partition(". ")[0]
                fatal[rollout] = Failure(f"on this reply, the environment's worker {how}", self._last_death)
        return fatal

    async def _start(
        self, split: Split, row: int, rollouts: list[int], transcript: Transcript, answer_turn: AnswerTurn
    ) -> tuple[int, _Running]:
        await self._ready.wait()
        transcript.begin(rollouts)
        number = next(self._numbers)
        self._groups[number] = _Running(transcript, answer_turn)
        self._worker.send(RunGroup(number, split, row, rollouts))
        return number, self._groups[number]

    async def _finish(self, number: int, running: _Running) -> GroupDone | None:
        try:
            return await asyncio.shield(running.done)
        finally:
            for call in running.calls:
                call.cancel()
            if self._groups.pop(number, None):
                running.done.cancel()
                self._worker.send(Cancel(number))

    async def _listen(self, tasks: asyncio.TaskGroup) -> None:
        async for message in self._worker.messages():
            match message:
                case TurnRequest() if running := self._groups.get(message.group):
                    running.calls.add(call := tasks.create_task(self._answer(message, running)))
                    call.add_done_callback(running.calls.discard)
                case GroupDone() if message.group in self._groups:
                    self._groups.pop(message.group).done.set_result(message)
                    self._deaths.clear()
                case Ping():
                    self._pong.set()
                case Loaded():
                    if not self.loaded.done():
                        self.loaded.set_result(message)
                    elif message.fingerprints != self.loaded.result().fingerprints:
                        raise RunError(
                            f'env "{self.label}" has other examples or another source after its restart. '
                            "Its data or its code was edited, or it draws examples without a seed."
                        )
                    self._ready.set()
                case Notice("refusal", text) if not self.loaded.done():
                    raise InputError(f'env "{self.label}": {text}', f"The traceback is in {self._log}")
                case Notice("warning", text):
                    self._reporter.write("warning", f'env "{self.label}": {text}')
                case Notice("stage" | "caveat" as kind, text) if not self.loaded.done():
                    self._reporter.write(kind, f'env "{self.label}": {text}')

    async def _answer(self, ask: TurnRequest, running: _Running) -> None:
        # A secret that the model has seen would be in the stored token ids, and could be learned.
        ask = replace(ask, messages=redact_variables(ask.messages), tools=redact_variables(ask.tools))
        transcript = running.transcript
        if not (answer := transcript.recall(ask)):
            answer = await running.answer_turn(ask, transcript.histories[ask.rollout])
            if not answer.error:
                transcript.add(ask, answer)
        self._worker.send(answer)

    async def _kill_if_hung(self) -> None:
        """The worker times its rollouts itself. This is for a call that has stopped its whole event loop."""
        await self._ready.wait()
        while True:
            self._pong.clear()
            self._worker.send(Ping())
            try:
                await asyncio.wait_for(self._pong.wait(), self._env.timeout)
            except TimeoutError:
                self._hung = True
                self._worker.signal(signal.SIGUSR1)  # it prints its stacks
                await asyncio.sleep(1)
                self._worker.signal(signal.SIGKILL)
                return
            await asyncio.sleep(min(PING_SECONDS, self._env.timeout / 4))
