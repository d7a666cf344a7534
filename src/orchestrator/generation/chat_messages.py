"""These functions inspect and normalise chat messages, which are dicts in OpenAI's format."""

from typing import Any

from orchestrator.generation.tool_calls import json_or_text
from orchestrator.worker.protocol import Json
from rl_core.errors import InputError


def is_plain_text(messages: list[Json]) -> bool:
    """Tells whether the prompt is a plain string, for a base model."""
    return bool(messages) and messages[0]["role"] == "text"


def ends_with_prefill(messages: list[Json]) -> bool:
    """Tells whether the prompt ends with the start of the assistant's reply, which the model is to continue."""
    if len(messages) < 2:
        return False
    last = messages[-1]
    return last["role"] == "assistant" and not last.get("tool_calls")


def same_message(first: Json, second: Json) -> bool:
    """Compares roles, texts and tool calls. Reasoning is left out, since many clients do not send it back."""
    return first == second or _compared_parts(first) == _compared_parts(second)


def _compared_parts(message: Json) -> tuple[str, str, list[Json]]:
    functions = [call["function"] for call in message.get("tool_calls") or []]
    return message["role"], content_text(message.get("content")), functions


def for_template(message: Json) -> Json:
    """Returns the message as templates want it: text as a string, arguments as a dict, and no empty key."""
    normalised = {key: value for key, value in message.items() if value}
    normalised["content"] = content_text(message.get("content"))
    if "</think>" in normalised["content"]:  # the content has kept its thinking block
        normalised.pop("reasoning_content", None)
    if "tool_calls" in normalised:
        normalised["tool_calls"] = [_with_parsed_arguments(call) for call in normalised["tool_calls"]]
    return normalised


def _with_parsed_arguments(call: Json) -> Json:
    function = call["function"]
    arguments = function["arguments"]
    if isinstance(arguments, str):  # as OpenAI's format has them. Data for transformers has an object
        arguments = json_or_text(arguments)
    return call | {"function": function | {"arguments": arguments}}


def content_text(content: Any) -> str:
    """Returns a message's content as one string. It may be a string, None, or a list of text parts."""
    if not isinstance(content, list):
        return content or ""
    other_types = [part.get("type") for part in content if part.get("type") != "text"]
    if other_types and other_types[0]:
        raise InputError(f'a prompt holds content of type "{other_types[0]}". Only text is supported.')
    return "".join(part["text"] for part in content)
