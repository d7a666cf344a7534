"""The verifiers client of one rollout. It hands each model call to the orchestrator, which keeps the exact ids."""

import time
from typing import Any

import verifiers as vf
from verifiers.clients import Client
from verifiers.types import Response, ResponseMessage, ResponseTokens, ToolCall, Usage

from orchestrator.worker.protocol import Ask, Json, Reply


def plain(messages: Any) -> list[Json]:
    """verifiers' messages in the form of OpenAI's chat API."""
    if isinstance(messages, str):
        return [{"role": "text", "content": messages}]
    found = [
        dict(message) if isinstance(message, dict) else message.model_dump(mode="json", exclude_none=True)
        for message in messages or []
    ]
    for message in found:
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = [
                {"id": call["id"], "type": "function", "function": {key: call[key] for key in ("name", "arguments")}}
                for call in calls
            ]
    return found


class TokenClient(Client):
    def __init__(self, ask: Ask) -> None:
        super().__init__(None)
        self._ask = ask
        self.turns = 0
        self.refusal: Reply | None = None  # the last call that got no turn, even if the environment hides it

    async def get_response(self, prompt: Any, model: str, sampling_args: Any, tools: Any = None, **_: Any) -> Any:
        offered = [{"type": "function", "function": tool.model_dump(exclude={"strict"})} for tool in tools or []]
        answer = await self._ask(plain(prompt), offered)
        if answer.error:
            self.refusal = answer
            raise (vf.OverlongPromptError if answer.too_long else vf.ModelError)(answer.error)
        self.turns += 1
        given, sampled = len(answer.prompt_ids), len(answer.sampled_ids)
        tokens = ResponseTokens(
            prompt_ids=answer.prompt_ids,
            prompt_mask=[0] * given,
            completion_ids=answer.sampled_ids,
            completion_mask=[1] * sampled,
            completion_logprobs=answer.logprobs,
        )
        calls = [ToolCall(id=call["id"], **call["function"]) for call in answer.message.get("tool_calls", [])]
        message = ResponseMessage(
            content=answer.message["content"],
            reasoning_content=answer.message.get("reasoning_content"),
            tool_calls=calls or None,
            finish_reason="tool_calls" if calls else answer.finish_reason,
            is_truncated=answer.finish_reason == "length",
            tokens=tokens if sampled else None,
        )
        usage = Usage(prompt_tokens=given, reasoning_tokens=0, completion_tokens=sampled, total_tokens=given + sampled)
        return Response(id=str(answer.call), created=int(time.time()), model=model, usage=usage, message=message)

    async def close(self) -> None:
        pass

    def _unused(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("get_response does not go through a provider's native API")

    setup_client = to_native_tool = to_native_prompt = _unused
    get_native_response = raise_from_native_response = from_native_response = _unused
