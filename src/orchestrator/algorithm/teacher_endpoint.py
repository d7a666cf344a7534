"""This module asks a teacher that runs elsewhere: any chat endpoint for replies, and vLLM for logprobs."""

import asyncio
import os
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace

from orchestrator.chat.template import ChatTemplate
from orchestrator.envs.scores import Exchanges
from orchestrator.generation.openai_endpoint import OpenAIEndpoint
from orchestrator.worker.protocol import Reply, TurnRequest
from rl_core.config import Sampling
from rl_core.config.algorithms import EndpointClient
from rl_core.errors import InputError, RunError
from rl_core.images.store import ImageStore
from rl_core.network.client import InferenceClient, InferenceError, ServerLost

OUTAGE_SECONDS = 120  # for which an endpoint may be away, since only its owner can restart it
RETRY_SECONDS = 2
UNKNOWN_LENGTH = 2**31


@dataclass
class TeacherEndpoint:
    """Asks a teacher that Tercet has not started. If that stays away, the run ends with an error that names it."""

    model: str
    settings: EndpointClient
    client: InferenceClient
    chat: ChatTemplate  # the policy's, whose tokens it scores
    images: ImageStore
    max_seq_len: int = UNKNOWN_LENGTH
    chat_endpoint: OpenAIEndpoint | None = None

    def with_sampling(self, sampling: Sampling) -> "TeacherEndpoint":
        endpoint = OpenAIEndpoint(
            self.settings.base_url, self.settings.api_key_var or "", self.model, sampling, self.images
        )
        return replace(self, chat_endpoint=endpoint)

    async def score(self, group: int | str, ids: list[int], first: int) -> list[float]:
        deadline = time.monotonic() + OUTAGE_SECONDS
        while True:
            try:
                return await self.client.score(self.model, ids, first, with_images=self.chat.for_server(ids))
            except InferenceError as error:
                if not isinstance(error, ServerLost) or time.monotonic() > deadline:
                    raise self._failure(error.message) from None
            await asyncio.sleep(RETRY_SECONDS)

    async def answer(self, group: int | str, request: TurnRequest, history: Exchanges) -> Reply:
        assert self.chat_endpoint
        deadline = time.monotonic() + OUTAGE_SECONDS
        while True:
            reply = await self.chat_endpoint.answer(group, request, history)
            if reply.blame == "model":  # as it also is without an error
                return reply
            if reply.blame == "credentials" or time.monotonic() > deadline:
                raise self._failure(reply.error)
            await asyncio.sleep(RETRY_SECONDS)

    def _failure(self, cause: str) -> RunError:
        return RunError(f'the teacher "{self.model}" at {self.settings.base_url} has failed: {cause}')


async def connect_endpoint(
    model: str,
    settings: EndpointClient,
    chat: ChatTemplate,
    images: ImageStore,
    stack: AsyncExitStack,
    must_score: bool,
) -> TeacherEndpoint:
    key = os.environ.get(settings.api_key_var, "") if settings.api_key_var else ""
    client = await stack.enter_async_context(InferenceClient(settings.base_url, foreign_key=key))
    endpoint = TeacherEndpoint(model, settings, client, chat, images)
    try:
        if must_score:
            endpoint.max_seq_len = await _context_length(client, model)
            await client.score(model, [1, 2, 3], first=1)
        else:
            request = TurnRequest(0, 0, 0, [{"role": "user", "content": "Hello."}])
            trial = endpoint.with_sampling(Sampling(max_tokens=16)).chat_endpoint
            assert trial
            if error_text := (await trial.answer(0, request, [])).error:
                raise InferenceError(error_text)
    except (InferenceError, ValueError, LookupError) as error:
        advice = "This loss needs its logprobs, which take a vLLM server." if must_score else ""
        if isinstance(error, ServerLost) and error.http_status is None:
            advice = "Check the URL, and start that server."
        raise InputError(f'the teacher "{model}" at {settings.base_url} cannot be used: {error}\n{advice}') from None
    return endpoint


async def _context_length(client: InferenceClient, model: str) -> int:
    served = await client.models()
    names = [entry["id"] for entry in served]
    if model not in names:
        raise InferenceError(f"it serves no model of that name, but only: {', '.join(names)}")
    return served[0].get("max_model_len") or UNKNOWN_LENGTH  # an adapter has its base model's
