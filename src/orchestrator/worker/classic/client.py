"""A rollout's verifiers client hands each model call to the orchestrator, which keeps the exact token ids."""

import time
from typing import Any

import verifiers as vf
from verifiers.clients import Client
from verifiers.types import Response, ResponseMessage, ResponseTokens, ToolCall, Usage

from orchestrator.worker.protocol import CallModel, Json, Reply


class TokenClient(Client):
    """Stands in for the model in one rollout."""

    def __init__(self, call_model: CallModel) -> None:
        super().__init__(None)
        self._call_model = call_model
        self.turns = 0
        self.refusal: Reply | None = None  # of the last call that got no turn, even if the environment hides it

    async def get_response(self, prompt: Any, model: str, sampling_args: Any, tools: Any = None, **_: Any) -> Any:
        openai_tools = [{"type": "function", "function": tool.model_dump(exclude={"strict"})} for tool in tools or []]
        reply = await self._call_model(to_openai_messages(prompt), openai_tools)
        if reply.error:
            self.refusal = reply
            if reply.too_long:
                raise vf.OverlongPromptError(reply.error)
            raise vf.ModelError(reply.error)
        self.turns += 1
        return _to_response(reply, model)

    async def close(self) -> None:
        pass

    def _unused(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("get_response does not go through a provider's native API")

    # The base class declares these as abstract.
    setup_client = _unused
    to_native_tool = _unused
    to_native_prompt = _unused
    get_native_response = _unused
    raise_from_native_response = _unused
    from_native_response = _unused


def to_openai_messages(messages: Any) -> list[Json]:
    """Returns verifiers' messages in the form of OpenAI's chat API. A base model's prompt gets the role "text"."""
    if isinstance(messages, str):
        return [{"role": "text", "content": messages}]
    return [_to_openai_message(message) for message in messages or []]


def _to_openai_message(message: Any) -> Json:
    table = dict(message) if isinstance(message, dict) else message.model_dump(mode="json", exclude_none=True)
    tool_calls = table.pop("tool_calls", None)
    if tool_calls:
        table["tool_calls"] = [_to_openai_tool_call(call) for call in tool_calls]
    return table


def _to_openai_tool_call(call: Json) -> Json:
    function = {"name": call["name"], "arguments": call["arguments"]}
    return {"id": call["id"], "type": "function", "function": function}


def _to_response(reply: Reply, model: str) -> Any:
    prompt_length = len(reply.prompt_ids)
    sampled_length = len(reply.sampled_ids)
    tokens = ResponseTokens(
        prompt_ids=reply.prompt_ids,
        prompt_mask=[0] * prompt_length,
        completion_ids=reply.sampled_ids,
        completion_mask=[1] * sampled_length,
        completion_logprobs=reply.logprobs,
    )
    tool_calls = [ToolCall(id=call["id"], **call["function"]) for call in reply.message.get("tool_calls", [])]
    message = ResponseMessage(
        content=reply.message["content"],
        reasoning_content=reply.message.get("reasoning_content"),
        tool_calls=tool_calls or None,
        finish_reason="tool_calls" if tool_calls else reply.finish_reason,
        is_truncated=reply.finish_reason == "length",
        tokens=tokens if reply.sampled_ids else None,  # a hosted model's reply has no ids
    )
    usage = Usage(
        prompt_tokens=prompt_length,
        reasoning_tokens=0,
        completion_tokens=sampled_length,
        total_tokens=prompt_length + sampled_length,
    )
    # The id tells us later which calls the environment has kept as the rollout's turns.
    return Response(id=str(reply.call), created=int(time.time()), model=model, usage=usage, message=message)
