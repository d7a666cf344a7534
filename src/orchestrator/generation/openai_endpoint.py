"""This module answers model calls from an OpenAI-compatible endpoint. That gives messages, and no token ids."""

import asyncio
import os
from typing import Any

import openai

from orchestrator.envs.scores import Exchanges
from orchestrator.worker.blame import blame, blame_status
from orchestrator.worker.protocol import Json, Reply, TurnRequest
from rl_core.config import Sampling
from rl_core.images.decoding import data_url
from rl_core.images.store import ImageStore, referenced_key, with_image_urls

MAX_CONCURRENT_REQUESTS = 32
MAX_ERROR_LENGTH = 500


class OpenAIEndpoint:
    """Takes the place of the sampler when `rl eval` or the teacher is given a URL."""

    def __init__(self, url: str, api_key_var: str, model: str, sampling: Sampling, images: ImageStore) -> None:
        self._images = images
        self._client = openai.AsyncOpenAI(base_url=url, api_key=os.environ.get(api_key_var) or "none", max_retries=4)
        self._slots = asyncio.Semaphore(MAX_CONCURRENT_REQUESTS)
        self._settings = {"model": model} | _sampling_fields(sampling, self._client.base_url.host)

    async def answer(self, group: int | str, request: TurnRequest, history: Exchanges) -> Reply:
        """Returns the rollout's next turn, or why there is none."""
        body = self._body(request, is_first_turn=not history)
        try:
            async with self._slots:
                response: Any = await self._client.post("/chat/completions", body=body, cast_to=object)
            if isinstance(response, dict) and isinstance(response.get("error"), dict):  # as gateways answer
                return _gateway_failure(request, response["error"])
            choice = response["choices"][0]
            message = choice["message"]
        except (openai.OpenAIError, LookupError, TypeError) as error:
            return self._failure(request, error)
        was_cut_off = choice.get("finish_reason") == "length"
        return Reply(request.call, _reply_message(message, request.keeps_thinking), "length" if was_cut_off else "stop")

    def _body(self, request: TurnRequest, is_first_turn: bool) -> Json:
        messages = with_image_urls([_without_reasoning(message) for message in request.messages], self._as_data)
        body: Json = self._settings | {"messages": messages}
        if request.tools:
            body["tools"] = request.tools
        if is_first_turn and request.messages[-1]["role"] == "assistant":  # a prefill, as vLLM and SGLang spell it
            body["continue_final_message"] = True
            body["add_generation_prompt"] = False
        return body

    def _as_data(self, url: str) -> str:
        key = referenced_key(url)
        return data_url(self._images.read(key)) if key else url

    def _failure(self, request: TurnRequest, error: Exception) -> Reply:
        url = str(self._client.base_url)
        text = f"the endpoint {url} gave no answer: {type(error).__name__}: {error}"[:MAX_ERROR_LENGTH]
        if isinstance(error, openai.NotFoundError) and "/v1" not in url:
            text += " (most such URLs end in /v1)"
        # Servers share no code for this, so only their own words tell.
        too_long = "context length" in str(error).replace("_", " ")
        return Reply(request.call, error=text, blame=blame(error), too_long=too_long)


def _sampling_fields(sampling: Sampling, host: str) -> Json:
    """Returns the sampling settings as fields of a request. One that is at its default is left out."""
    # OpenAI's newer models refuse max_tokens, and some other servers know nothing else.
    limit_name = "max_completion_tokens" if host.endswith(".openai.com") else "max_tokens"
    fields: Json = {limit_name: sampling.max_tokens, "temperature": sampling.temperature}
    if 0 < sampling.top_p < 1:
        fields["top_p"] = sampling.top_p
    if sampling.top_k > 0:
        fields["top_k"] = sampling.top_k
    if sampling.stop:
        fields["stop"] = sampling.stop
    if sampling.enable_thinking is not None:
        fields["chat_template_kwargs"] = {"enable_thinking": sampling.enable_thinking}
    return fields


def _without_reasoning(message: Json) -> Json:
    return {key: value for key, value in message.items() if key != "reasoning_content"}


def _gateway_failure(request: TurnRequest, error: Json) -> Reply:
    code = error.get("code")
    text = f"the endpoint gave no answer: {error}"[:MAX_ERROR_LENGTH]
    return Reply(request.call, error=text, blame=blame_status(code) if isinstance(code, int) else "outage")


def _reply_message(received: Json, keeps_thinking: bool) -> Json:
    """Returns the endpoint's message in the form that `ChatTemplate.parse_reply` gives."""
    content = received.get("content") or ""
    message = {"role": "assistant", "content": content}
    reasoning = received.get("reasoning_content") or received.get("reasoning")
    if reasoning:
        message["reasoning_content"] = reasoning
        if keeps_thinking and content:
            message["content"] = f"<think>\n{reasoning.strip()}\n</think>\n\n{content.lstrip()}"
    if received.get("tool_calls"):
        message["tool_calls"] = received["tool_calls"]
    return message
