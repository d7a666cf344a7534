"""The verifiers client of one rollout. It hands each model call to the orchestrator, which keeps the exact ids."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

import verifiers as vf
from verifiers.clients import Client
from verifiers.types import Response, ResponseMessage, ResponseTokens, Usage

from orchestrator.worker.protocol import Answer
from rl_core.messages import ChatMessage

Ask = Callable[[list[ChatMessage]], Awaitable[Answer]]


def plain(messages: Any) -> list[ChatMessage]:
    if isinstance(messages, str):
        return [{"role": "text", "content": messages}]
    return [
        dict(message) if isinstance(message, dict) else message.model_dump(mode="json", exclude_none=True)
        for message in messages or []
    ]


class TokenClient(Client):
    def __init__(self, ask: Ask) -> None:
        super().__init__(None)
        self._ask = ask
        self.refusal: Answer | None = None  # the last call that got no turn, even if the environment hides it

    async def get_response(self, prompt: Any, model: str, sampling_args: Any, tools: Any = None, **_: Any) -> Any:
        if tools:
            raise vf.ModelError("tool calling is not available yet")
        answer = await self._ask(plain(prompt))
        if (turn := answer.turn) is None:
            self.refusal = answer
            raise (vf.OverlongPromptError if answer.too_long else vf.ModelError)(answer.error)
        given, sampled = len(turn.prompt_ids), len(turn.sampled_ids)
        tokens = ResponseTokens(
            prompt_ids=turn.prompt_ids,
            prompt_mask=[0] * given,
            completion_ids=turn.sampled_ids,
            completion_mask=[1] * sampled,
            completion_logprobs=turn.logprobs,
        )
        message = ResponseMessage(
            content=answer.text,
            finish_reason=turn.finish_reason,
            is_truncated=turn.finish_reason == "length",
            tokens=tokens,
        )
        usage = Usage(prompt_tokens=given, reasoning_tokens=0, completion_tokens=sampled, total_tokens=given + sampled)
        return Response(id=str(answer.call), created=int(time.time()), model=model, usage=usage, message=message)

    async def close(self) -> None:
        pass

    def _unused(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("get_response does not go through a provider's native API")

    setup_client = to_native_tool = to_native_prompt = _unused
    get_native_response = raise_from_native_response = from_native_response = _unused
