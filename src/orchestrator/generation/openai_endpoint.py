"""Answers model calls from an OpenAI-compatible endpoint. That gives no token ids, so it serves evals alone."""

import asyncio
import os
from typing import Any

import openai

from orchestrator.envs.scores import Exchanges
from orchestrator.worker.blame import blame, blame_status
from orchestrator.worker.protocol import Reply, TurnRequest
from rl_core.config import Sampling

MAX_REQUESTS = 32  # at once


class OpenAIEndpoint:
    def __init__(self, url: str, api_key_var: str, model: str, sampling: Sampling) -> None:
        self._client = openai.AsyncOpenAI(base_url=url, api_key=os.environ.get(api_key_var) or "none", max_retries=4)
        self._slots = asyncio.Semaphore(MAX_REQUESTS)
        # OpenAI's newer models refuse max_tokens, and some other servers know nothing else.
        limit = "max_completion_tokens" if self._client.base_url.host.endswith(".openai.com") else "max_tokens"
        self._body: dict[str, Any] = {"model": model, limit: sampling.max_tokens, "temperature": sampling.temperature}
        optional = {
            "top_p": sampling.top_p < 1 and sampling.top_p,
            "top_k": max(sampling.top_k, 0),
            "stop": sampling.stop,
            "chat_template_kwargs": sampling.enable_thinking is not None
            and {"enable_thinking": sampling.enable_thinking},
        }
        self._body |= {key: value for key, value in optional.items() if value}

    async def answer(self, group: int | str, ask: TurnRequest, history: Exchanges) -> Reply:
        messages = [{key: value for key, value in each.items() if key != "reasoning_content"} for each in ask.messages]
        body = self._body | {"messages": messages} | ({"tools": ask.tools} if ask.tools else {})
        if ask.messages[-1]["role"] == "assistant" and not history:  # as vLLM and SGLang spell it
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        try:
            async with self._slots:
                reply: Any = await self._client.post("/chat/completions", body=body, cast_to=object)
            if isinstance(reply, dict) and isinstance(problem := reply.get("error"), dict):  # as gateways answer
                whose = blame_status(code) if isinstance(code := problem.get("code"), int) else "outage"
                return Reply(ask.call, error=f"the endpoint gave no answer: {problem}"[:500], blame=whose)
            given, reason = reply["choices"][0]["message"], reply["choices"][0].get("finish_reason")
        except (openai.OpenAIError, LookupError, TypeError) as error:
            text = f"the endpoint {self._client.base_url} gave no answer: {type(error).__name__}: {error}"[:500]
            if isinstance(error, openai.NotFoundError) and "/v1" not in str(self._client.base_url):
                text += " (most such URLs end in /v1)"
            too_long = "context length" in text.replace("_", " ")
            return Reply(ask.call, error=text, blame=blame(error), too_long=too_long)
        message = {"role": "assistant", "content": given.get("content") or ""}
        if reasoning := given.get("reasoning_content") or given.get("reasoning"):
            message["reasoning_content"] = reasoning
            if ask.keeps_thinking and message["content"]:
                message["content"] = f"<think>\n{reasoning.strip()}\n</think>\n\n{message['content'].lstrip()}"
        if given.get("tool_calls"):
            message["tool_calls"] = given["tool_calls"]
        return Reply(ask.call, message, "length" if reason == "length" else "stop")
