"""These are the real models that an algorithm's `annotate` may ask: the policy, and the teacher."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from orchestrator.chat.messages import with_added_text
from orchestrator.chat.template import ChatTemplate
from orchestrator.envs.scores import Exchanges
from orchestrator.generation.sampler import Sampler
from orchestrator.worker.protocol import Reply, TurnRequest
from rl_core.algorithm.declaration import Need
from rl_core.algorithm.shapes import ByTurn
from rl_core.errors import InputError, RunError
from rl_core.events import Reporter
from rl_core.messages import ChatMessage, Rollout, Turn
from rl_core.network.client import InferenceError
from rl_core.prefixes import common_prefix_length


class ModelServer(Protocol):
    """Is the way to one model, wherever that runs."""

    max_seq_len: int

    async def score(self, group: int | str, ids: list[int], first: int) -> list[float]:
        """Returns the logprobs of `ids[first:]`, each given all before it."""

    async def answer(self, group: int | str, request: TurnRequest, history: Exchanges) -> Reply: ...


@dataclass
class AskedModel:
    """Implements `Model` for one group."""

    title: str  # as a message calls it
    server: ModelServer  # which samples greedily
    policy: Sampler  # whose tokens the rollouts have
    group: int
    undeclared_need: Need | None  # that the algorithm must declare before it asks for logprobs

    async def logprobs(self, rollout: Rollout, hint: str = "") -> ByTurn:
        if self.undeclared_need:  # the run has then not made sure that the server can give them
            raise InputError(f'annotate asks {self.title} for logprobs. Declare needs="{self.undeclared_need}".')
        edit = _hint_edit(self.policy, rollout, hint) if hint else PromptEdit([], [])
        by_sequence = await asyncio.gather(*(self._score(turns, edit) for turns in _sequences(rollout.turns)))
        return [logprobs for by_turn in by_sequence for logprobs in by_turn]

    async def chat(self, messages: list[ChatMessage]) -> str:
        reply = await self.server.answer(self.group, TurnRequest(0, self.group, 0, messages), [])
        if reply.error:
            raise RunError(f"{self.title} gave no reply: {reply.error}")
        return reply.message["content"]

    async def _score(self, turns: list[Turn], edit: "PromptEdit") -> ByTurn:
        """Scores in one request some turns of which each extends the one before."""
        original = turns[-1].prompt_ids + turns[-1].sampled_ids
        ids = edit.apply(original)
        shift = len(ids) - len(original)
        first = len(turns[0].prompt_ids) + shift
        scored_ids = ids[: self.server.max_seq_len - 1]  # the server wants room for one more token
        if len(ids) > self.server.max_seq_len:
            self.policy.reporter.warn(
                f"a rollout is longer than the {self.server.max_seq_len} tokens that {self.title} takes. "
                "Its last tokens get the sampler's own logprobs."
            )
        try:
            scores = await self.server.score(self.group, scored_ids, first) if first < len(scored_ids) else []
        except InferenceError as error:
            raise RunError(f"{self.title} gave no logprobs: {error}") from None

        by_turn = []
        for turn in turns:
            start = len(turn.prompt_ids) + shift - first
            own_scores = scores[start : start + len(turn.sampled_ids)]
            by_turn.append(own_scores + turn.logprobs[len(own_scores) :])
        return by_turn


@dataclass
class GroupModels:
    """Implements `Models` for one group."""

    policy: AskedModel
    teacher_if_any: AskedModel | None
    chat: ChatTemplate
    reporter: Reporter

    @property
    def teacher(self) -> AskedModel:
        if not self.teacher_if_any:
            raise InputError('annotate asks the teacher. Declare needs="teacher_logprobs", and add a [teacher] table.')
        return self.teacher_if_any

    def decode(self, ids: Sequence[int]) -> str:
        return self.chat.decode(ids)

    def warn(self, text: str) -> None:
        self.reporter.warn(text)


@dataclass
class PromptEdit:
    """Replaces the start of a rollout's token sequences."""

    old_start: list[int]
    new_start: list[int]

    def apply(self, ids: list[int]) -> list[int]:
        if ids[: len(self.old_start)] == self.old_start:
            return self.new_start + ids[len(self.old_start) :]
        return self.new_start + ids  # the environment has begun a new chat, which then follows the hint


def _hint_edit(policy: Sampler, rollout: Rollout, hint: str) -> PromptEdit:
    """Renders the prompt with the hint, and returns the edit that ends where the two prompts agree again."""
    messages = list(rollout.prompt)
    last = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
    messages[last] = with_added_text(messages[last], f"\n\n{hint}")
    hinted = policy.chat.prompt_ids(TurnRequest(0, 0, 0, messages, rollout.tools), [], policy.sampling.enable_thinking)

    plain = rollout.turns[0].prompt_ids
    shared_end = common_prefix_length(plain[::-1], hinted[::-1])
    return PromptEdit(plain[: len(plain) - shared_end], hinted[: len(hinted) - shared_end])


def _sequences(turns: list[Turn]) -> list[list[Turn]]:
    """Splits the turns wherever a prompt does not extend the turn before."""
    sequences: list[list[Turn]] = []
    for turn in turns:
        if not sequences or not turn.extends(sequences[-1][-1]):
            sequences.append([])
        sequences[-1].append(turn)
    return sequences
