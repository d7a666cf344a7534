"""The sampler answers an environment's model call with one turn, within the length budget."""

import hashlib
from dataclasses import dataclass, replace
from typing import Self

from jinja2 import TemplateError

from orchestrator.chat.environment_spans import environment_spans
from orchestrator.chat.template import ChatTemplate
from orchestrator.envs.scores import Exchanges
from orchestrator.generation.replica import SampleRequest
from orchestrator.generation.router import Router
from orchestrator.worker.protocol import Reply, TurnRequest
from rl_core.config import Sampling
from rl_core.events import Reporter
from rl_core.images.store import BadImage
from rl_core.messages import Turn, Weights
from rl_core.network.client import InferenceError, KeyRefused, ServerLost

FOREIGN_TOOLS = (
    "the chat template has a format for tool calls that Tercet cannot read, so the model is asked for Qwen's instead. "
    "A tokenizer with a response_template would make its own format readable."
)


@dataclass
class Sampler:
    """Renders a chat to token ids, has a replica continue them, and parses the result into a message."""

    router: Router
    chat: ChatTemplate
    reporter: Reporter
    sampling: Sampling
    max_seq_len: int
    seed: int
    weights: Weights | None = None  # without them, each turn takes the newest version
    marks_environment: bool = False  # whether each turn is to say which tokens of its prompt the environment wrote

    def for_eval(self, weights: Weights, sampling: Sampling) -> Self:
        """Returns a sampler that keeps to one version, and has its own sampling settings."""
        return replace(self, weights=weights, sampling=sampling)

    async def answer(
        self, group: int | str, request: TurnRequest, history: Exchanges, cohort: str = "", first_rollout: int = 0
    ) -> Reply:
        """Returns the rollout's next turn, or why there is none.

        `group` seeds the turn, and keeps a group on one replica. In training it is the number of the group's draw.
        `first_rollout` is how many rollouts the group has had in an earlier round.
        """
        try:
            prompt_ids = self.chat.prompt_ids(request, history, self.sampling.enable_thinking)
        except TemplateError as error:
            return Reply(request.call, error=f"the model's chat template refused the messages: {error}")
        except BadImage as error:
            if not history:
                raise
            return Reply(request.call, error=str(error))  # the model may have asked a tool for it, as by an empty crop
        room = self.max_seq_len - len(prompt_ids)
        if room < 1:
            if history:
                self._warn_of_budget()
            return self.refuse_long_prompt(request, prompt_ids)

        if request.tools and self.chat.dialect.is_foreign:
            self.reporter.warn(FOREIGN_TOOLS)
        if self.chat.images and self.chat.images.is_ambiguous(prompt_ids):
            return Reply(request.call, error="the model has written an image's placeholder, and an image follows")

        limits = {
            "max_tokens": min(room, self.sampling.max_tokens),
            "stop": self.sampling.stop + self.chat.stop_strings(request.messages),
        }
        sample_request = SampleRequest(
            prompt_ids,
            self.sampling.model_copy(update=limits),
            self._turn_seed(group, first_rollout + request.rollout, turn=len(history)),
            self.chat.stop_ids,
            cohort="" if history else cohort,  # only first turns start at the same time
            with_images=self.chat.for_server(prompt_ids),
        )
        try:
            turn = await self._sample(group, sample_request)
        except KeyRefused as error:
            return Reply(request.call, error=str(error), blame="credentials")
        except ServerLost as error:
            return Reply(request.call, error=str(error), blame="outage")
        except InferenceError as error:  # the server is up, so the rollout's own tokens may be the cause
            return Reply(request.call, error=str(error))

        if turn.finish_reason == "length" and room < self.sampling.max_tokens:
            self._warn_of_budget()
        message = self.chat.parse_reply(request, prompt_ids, turn.sampled_ids, turn.finish_reason == "length")
        reply = Reply(
            request.call, message, turn.finish_reason, prompt_ids, turn.sampled_ids, turn.logprobs, turn.version
        )
        if self.marks_environment and history:
            _, last_reply = history[-1]
            thinking = self.sampling.enable_thinking
            reply.environment_spans = environment_spans(self.chat, request, prompt_ids, last_reply, thinking)
        return reply

    def refuse_long_prompt(self, request: TurnRequest, prompt_ids: list[int]) -> Reply:
        reason = f"a prompt of {len(prompt_ids)} tokens leaves no room within max_seq_len = {self.max_seq_len}"
        if image_tokens := sum(token < 0 for token in prompt_ids):
            reason += f". Its images take {image_tokens}, which images.processor can lower"
        return Reply(request.call, error=reason, too_long=True)

    async def score(self, group: int | str, ids: list[int], first: int) -> list[float]:
        """Returns the logprobs of `ids[first:]`, each given all before it."""
        versions = self.router.versions
        weights = self.weights or versions.newest
        with versions.use(weights):
            return await self.router.score(group, weights, ids, first, self.chat.for_server(ids))

    async def _sample(self, group: int | str, request: SampleRequest) -> Turn:
        versions = self.router.versions
        weights = self.weights or versions.newest
        with versions.use(weights):
            return await self.router.sample(group, weights, request)

    def _turn_seed(self, group: int | str, rollout: int, turn: int) -> int:
        digest = hashlib.sha256(f"{self.seed}/{group}/{rollout}/{turn}".encode()).digest()
        return int.from_bytes(digest[:7])

    def _warn_of_budget(self) -> None:
        self.reporter.warn(f"a rollout reached max_seq_len = {self.max_seq_len}, and is scored as truncated.")
