"""Answers an environment's model call with one turn, within the length budget."""

import hashlib
from dataclasses import dataclass, replace
from typing import Self

from jinja2 import TemplateError

from orchestrator.envs.scores import Exchanges
from orchestrator.generation.chat_template import ChatTemplate
from orchestrator.generation.router import Router
from orchestrator.worker.protocol import Reply, TurnRequest
from rl_core.config import Sampling
from rl_core.events import Reporter
from rl_core.messages import Weights
from rl_core.network.client import InferenceError, KeyRefused, ServerLost


@dataclass
class Sampler:
    replicas: Router
    chat: ChatTemplate
    reporter: Reporter
    sampling: Sampling
    max_seq_len: int
    seed: int
    weights: Weights | None = None  # if not the newest at each turn

    def fixed(self, weights: Weights, sampling: Sampling) -> Self:
        return replace(self, weights=weights, sampling=sampling)

    async def answer(self, group: int | str, ask: TurnRequest, history: Exchanges, cohort: str = "") -> Reply:
        """`group` seeds the turn. In training it is the group's number, from which its step and example follow."""
        try:
            prompt_ids = self.chat.prompt_ids(ask, history, self.sampling.enable_thinking)
        except TemplateError as error:
            return Reply(ask.call, error=f"the model's chat template refused the messages: {error}")
        room = self.max_seq_len - len(prompt_ids)
        if room < 1:
            if history:
                self._warn_of_budget()
            reason = f"a prompt of {len(prompt_ids)} tokens leaves no room within max_seq_len = {self.max_seq_len}"
            return Reply(ask.call, error=reason, too_long=True)

        sampling = self.sampling.model_copy(update={"max_tokens": min(room, self.sampling.max_tokens)})
        seed = int.from_bytes(hashlib.sha256(f"{self.seed}/{group}/{ask.rollout}/{len(history)}".encode()).digest()[:7])
        versions, request = self.replicas.versions, (prompt_ids, sampling, seed, self.chat.stop_ids)
        try:
            with versions.use(self.weights or versions.newest) as weights:
                turn = await self.replicas.sample(group, weights, *request, cohort="" if history else cohort)
        except KeyRefused as error:
            return Reply(ask.call, error=str(error), blame="credentials")
        except ServerLost as error:
            return Reply(ask.call, error=str(error), blame="outage")
        except InferenceError as error:
            return Reply(ask.call, error=str(error))
        if turn.finish_reason == "length" and room < self.sampling.max_tokens:
            self._warn_of_budget()
        message = self.chat.message(ask, prompt_ids, turn.sampled_ids)
        return Reply(ask.call, message, turn.finish_reason, prompt_ids, turn.sampled_ids, turn.logprobs, turn.version)

    def _warn_of_budget(self) -> None:
        self.reporter.warn(f"a rollout reached max_seq_len = {self.max_seq_len}, and is scored as truncated.")
