"""Answers an environment's model call with one turn, from the newest version and within the length budget."""

import hashlib

from jinja2 import TemplateError

from orchestrator.chat import Chat
from orchestrator.versions import Versions
from orchestrator.worker.protocol import Answer, AskTurn
from rl_core.client import InferenceClient, InferenceError
from rl_core.config import Sampling
from rl_core.events import Reporter


class Sampler:
    def __init__(
        self,
        client: InferenceClient,
        versions: Versions,
        chat: Chat,
        reporter: Reporter,
        sampling: Sampling,
        max_seq_len: int,
        seed: int,
    ) -> None:
        self._client, self._versions, self._chat, self._reporter = client, versions, chat, reporter
        self._sampling, self._max_seq_len, self._seed = sampling, max_seq_len, seed

    async def answer(self, ask: AskTurn, turn_number: int) -> Answer:
        try:
            prompt_ids = self._chat.prompt_ids(ask.messages)
        except TemplateError as error:
            return Answer(ask.call, error=f"the model's chat template refused the messages: {error}")
        room = self._max_seq_len - len(prompt_ids)
        if room < 1:
            if turn_number:
                self._warn_of_budget()
            reason = f"a prompt of {len(prompt_ids)} tokens leaves no room within max_seq_len = {self._max_seq_len}"
            return Answer(ask.call, error=reason, too_long=True)

        sampling = self._sampling.model_copy(update={"max_tokens": min(room, self._sampling.max_tokens)})
        # A group's number stands for its step and example: both follow from the order of admission.
        identity = f"{self._seed}/{ask.group}/{ask.rollout}/{turn_number}".encode()
        seed = int.from_bytes(hashlib.sha256(identity).digest()[:7])
        try:
            with self._versions.use_newest() as weights:
                turn = await self._client.sample(weights, prompt_ids, sampling, seed, self._chat.stop_ids)
        except InferenceError as error:
            return Answer(ask.call, error=str(error))
        if turn.finish_reason == "length" and room < self._sampling.max_tokens:
            self._warn_of_budget()
        return Answer(ask.call, turn, self._chat.text(turn.sampled_ids))

    def _warn_of_budget(self) -> None:
        self._reporter.warn(f"a rollout reached max_seq_len = {self._max_seq_len}, and is scored as truncated.")
