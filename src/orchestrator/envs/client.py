"""The orchestrator's client of an environment sends groups to its worker, and answers the worker's model calls.

A worker that dies or hangs is replaced. The rollouts that it had are then replayed one at a time, to find any whose
reply was the cause. Those fail, and the rest of each group runs again.
"""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from pathlib import Path

from orchestrator.envs.process import WorkerProcess
from orchestrator.envs.scores import Exchanges, GroupOutcome, RewardScale
from orchestrator.envs.system_prompt import with_system_prompt
from orchestrator.envs.transcript import Transcript
from orchestrator.worker.deltas import TurnCodec
from orchestrator.worker.protocol import (
    Cancel,
    Failure,
    GroupDone,
    Load,
    Loaded,
    Notice,
    Outcome,
    PackedRequest,
    Ping,
    Reply,
    RunGroup,
    Split,
    TurnRequest,
)
from rl_core.config import Env
from rl_core.errors import InputError, RunError
from rl_core.events import Reporter
from rl_core.interpreters import env_python
from rl_core.logs import describe_exit
from rl_core.secrets import redact_variables

AnswerTurn = Callable[[TurnRequest, Exchanges], Awaitable[Reply]]  # takes a request and its rollout's turns so far
PING_SECONDS = 10
MAX_FATAL_REPLIES = 8  # in a row. After that, the fault is hardly the model's


@dataclass
class _GroupAttempt:
    """Holds a group that the worker is running. If the worker dies, the group's next attempt gets a new number."""

    number: int
    transcript: Transcript
    answer_turn: AnswerTurn
    codecs: dict[int, TurnCodec]  # by the rollout's number
    result: asyncio.Future[GroupDone | None] = field(default_factory=asyncio.Future)  # None if the worker has died
    model_calls: set[asyncio.Task[None]] = field(default_factory=set)  # that are under way


class EnvClient:
    """Runs groups in one environment's worker, and keeps that worker alive."""

    def __init__(
        self, env: Env, load: Load, log: Path, scratch_dir: str, max_restarts: int, reporter: Reporter
    ) -> None:
        self.id = env.id
        self.label = env.label
        self.args = env.args
        self.loaded: asyncio.Future[Loaded] = asyncio.Future()
        self.with_info = False  # whether each group is to have its example's info
        self.system_prompt = env.system_prompt  # `rl gepa` changes it, while no group runs
        self._env = env
        self._load = load
        self._log = log
        self._scratch_dir = scratch_dir
        self._max_restarts = max_restarts
        self._reporter = reporter

        self._attempts: dict[int, _GroupAttempt] = {}  # by number, oldest first
        self._attempt_numbers = count()
        self._admission = asyncio.Lock()  # held to start a group, and for as long as a rollout is replayed alone
        self._is_replaying = False

        self._worker = WorkerProcess(env_python(env), log, scratch_dir)
        self._worker_is_ready = asyncio.Event()
        self._ping_returned = asyncio.Event()
        self._worker_hung = False
        self._last_death = ""  # how the last worker ended
        self._unexplained_deaths = 0  # since a group last finished, or a replay found a rollout to blame
        self._deaths_in_replays = 0  # in a row

    @cached_property
    def scale(self) -> RewardScale:
        loaded = self.loaded.result()
        return RewardScale(loaded.reward_range, loaded.range_is_stated)

    @property
    def waits_for_model(self) -> bool:
        """Returns whether the oldest group is waiting for the model, rather than for the environment."""
        oldest = next(iter(self._attempts.values()), None)
        return oldest is not None and bool(oldest.model_calls)

    async def serve(self) -> None:
        """Serves the worker, and each one that replaces it, until it is cancelled. It raises if they keep dying."""
        while True:
            status = await self._serve_until_death()
            text = f'the worker of env "{self.label}" {self._last_death}'
            # Unless a signal has killed it, a worker that fails while it first loads would fail again.
            failed_to_load = status >= 0 and not self.loaded.done()
            too_many_restarts = self._unexplained_deaths > self._max_restarts
            if failed_to_load or too_many_restarts or self._deaths_in_replays > MAX_FATAL_REPLIES:
                raise RunError(text)
            self._reporter.write("warning", f"{text}\nIt is restarted, and its groups run again.")
            self._worker = WorkerProcess(env_python(self._env), self._log, self._scratch_dir)
            self._worker_hung = False

    def close(self) -> None:
        self._worker.signal(signal.SIGTERM)  # verifiers runs the environment's teardown on this signal

    async def run_group(self, split: Split, row: int, size: int, answer_turn: AnswerTurn) -> GroupOutcome:
        """Rolls out one example `size` times. `answer_turn` samples each turn."""
        transcript = Transcript()
        outcomes: dict[int, Outcome] = {}  # by rollout
        done = None
        while len(outcomes) < size:
            remaining = [rollout for rollout in range(size) if rollout not in outcomes]
            async with self._admission:
                attempt = await self._start(split, row, remaining, transcript, answer_turn)
            done = await self._wait_for(attempt)
            if done:
                outcomes.update(zip(remaining, done.outcomes, strict=True))
            else:
                outcomes.update(await self._find_fatal_rollouts(split, row, remaining, transcript))
        group = GroupOutcome(
            env=self.label,
            example_id=done.example_id if done else row,
            answer=done.answer if done else "",
            outcomes=[outcomes[rollout] for rollout in range(size)],
            histories=[transcript.histories[rollout] for rollout in range(size)],
            info=done.info if done else {},
        )
        for rollout in group.scored_rollouts:
            rollout.prompt = with_system_prompt(rollout.prompt, self.system_prompt)
        for failure in group.failures:
            if failure.blame == "credentials":
                advice = f'env "{self.label}": a service refused its credentials. Check its key.'
                raise RunError(f"{advice}\n{failure.error}\n{failure.details}".strip())
        return group

    async def _start(
        self, split: Split, row: int, rollouts: list[int], transcript: Transcript, answer_turn: AnswerTurn
    ) -> _GroupAttempt:
        await self._worker_is_ready.wait()
        transcript.begin_attempt(rollouts)
        number = next(self._attempt_numbers)
        codecs = {rollout: TurnCodec(number, rollout) for rollout in rollouts}
        attempt = _GroupAttempt(number, transcript, answer_turn, codecs)
        self._attempts[number] = attempt
        self._worker.send(RunGroup(number, split, row, rollouts, self.with_info))
        return attempt

    async def _wait_for(self, attempt: _GroupAttempt) -> GroupDone | None:
        """Returns the worker's answer, or None if it has died. If this is cancelled, so is the group in the worker."""
        try:
            return await asyncio.shield(attempt.result)
        finally:
            for model_call in attempt.model_calls:
                model_call.cancel()
            if attempt.number in self._attempts:  # the worker is still running it
                del self._attempts[attempt.number]
                attempt.result.cancel()
                self._worker.send(Cancel(attempt.number))

    async def _find_fatal_rollouts(
        self, split: Split, row: int, rollouts: list[int], transcript: Transcript
    ) -> dict[int, Failure]:
        """Replays each rollout alone, and returns a failure for each one that ends the worker again."""
        failures = {}
        for rollout in rollouts:
            if not transcript.has_turns(rollout):
                continue
            survived = await self._replay_alone(split, row, rollout, transcript)
            if not survived:
                first_sentence = self._last_death.partition(". ")[0]
                error = f"on this reply, the environment's worker {first_sentence}"
                failures[rollout] = Failure(error, details=self._last_death)
        return failures

    async def _replay_alone(self, split: Split, row: int, rollout: int, transcript: Transcript) -> bool:
        """Replays a rollout as far as it had come, with no other running. Returns whether the worker survived."""

        async def refuse_new_turn(request: TurnRequest, history: Exchanges) -> Reply:
            return Reply(request.call, error="the replay ends here")

        async with self._admission:
            other_results = [attempt.result for attempt in self._attempts.values()]
            if other_results:
                await asyncio.wait(other_results)
            attempt = await self._start(split, row, [rollout], transcript, refuse_new_turn)
            self._is_replaying = True
            try:
                return await self._wait_for(attempt) is not None
            finally:
                self._is_replaying = False

    async def _serve_until_death(self) -> int:
        """Serves the present worker, and returns its exit status."""
        await self._worker.connect()
        self._worker.send(self._load)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._listen(tasks))
            hang_detector = tasks.create_task(self._kill_if_hung())
            status = await self._worker.ended()
            hang_detector.cancel()
            self._record_death(status)
        return status

    def _record_death(self, status: int) -> None:
        """Notes how the worker has ended, and wakes all who wait for its groups."""
        self._worker_is_ready.clear()
        if self._is_replaying:
            self._deaths_in_replays += 1
            self._unexplained_deaths = 0
        else:
            self._unexplained_deaths += 1
        if self._worker_hung:
            self._last_death = f"hung for {self._env.timeout:g} s. Its stacks are in {self._log}"
        else:
            self._last_death = describe_exit(status, self._log)
        for attempt in self._attempts.values():
            attempt.result.set_result(None)
        self._attempts.clear()

    async def _listen(self, tasks: asyncio.TaskGroup) -> None:
        """Handles the worker's messages. It ignores those about a group that has been cancelled."""
        async for message in self._worker.messages():
            match message:
                case PackedRequest() if message.group in self._attempts:
                    attempt = self._attempts[message.group]
                    request = attempt.codecs[message.rollout].unpack_request(message)
                    model_call = tasks.create_task(self._answer(request, attempt))
                    attempt.model_calls.add(model_call)
                    model_call.add_done_callback(attempt.model_calls.discard)
                case GroupDone() if message.group in self._attempts:
                    self._attempts.pop(message.group).result.set_result(message)
                    self._deaths_in_replays = 0
                    if not self._is_replaying:  # a rollout that survives alone says nothing about its group
                        self._unexplained_deaths = 0
                case Ping():
                    self._ping_returned.set()
                case Loaded():
                    self._receive_loaded(message)
                case Notice():
                    self._receive_notice(message)

    def _receive_loaded(self, loaded: Loaded) -> None:
        if not self.loaded.done():
            self.loaded.set_result(loaded)
        elif loaded.fingerprints != self.loaded.result().fingerprints:
            raise RunError(
                f'env "{self.label}" has other examples or another source after its restart. '
                "Its data or its code was edited, or it draws examples without a seed."
            )
        self._worker_is_ready.set()

    def _receive_notice(self, notice: Notice) -> None:
        if self.loaded.done() and notice.kind not in ("warning", "refusal"):
            return  # the other kinds are about loading, which a restarted worker repeats
        text = f'env "{self.label}": {notice.text}'
        if notice.kind == "refusal":
            raise InputError(text, "" if self.loaded.done() else f"The traceback is in {self._log}")
        self._reporter.write(notice.kind, text)

    async def _answer(self, request: TurnRequest, attempt: _GroupAttempt) -> None:
        # A secret that the model has seen would be in the stored token ids, and could be learned.
        messages = with_system_prompt(request.messages, self.system_prompt)
        request = replace(request, messages=redact_variables(messages), tools=redact_variables(request.tools))
        transcript = attempt.transcript
        reply = transcript.replay(request)
        if reply is None:
            reply = await attempt.answer_turn(request, transcript.histories[request.rollout])
            if not reply.error:
                transcript.add(request, reply)
        self._worker.send(attempt.codecs[request.rollout].pack_reply(reply))

    async def _kill_if_hung(self) -> None:
        """Kills a worker in which some call has stopped the whole event loop. The worker times other waits."""
        await self._worker_is_ready.wait()
        while await self._answers_ping():
            await asyncio.sleep(min(PING_SECONDS, self._env.timeout / 4))
        self._worker_hung = True
        self._worker.signal(signal.SIGUSR1)  # it prints its stacks
        await asyncio.sleep(1)
        self._worker.signal(signal.SIGKILL)

    async def _answers_ping(self) -> bool:
        self._ping_returned.clear()
        self._worker.send(Ping())
        try:
            await asyncio.wait_for(self._ping_returned.wait(), self._env.timeout)
        except TimeoutError:
            return False
        return True
