"""These functions inspect and normalise chat messages, which are dicts in OpenAI's format."""

from typing import Any

from orchestrator.chat.tool_calls import json_or_text
from orchestrator.chat.turn_tokens import IMAGE_MARKER
from orchestrator.worker.protocol import Json
from rl_core.errors import InputError
from rl_core.images.store import image_urls, is_image_part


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
    """Compares roles, texts, images and tool calls. Reasoning is left out, since many clients do not send it back."""
    return first == second or _compared_parts(first) == _compared_parts(second)


def _compared_parts(message: Json) -> tuple[str, str, list[str], list[Json]]:
    functions = [call["function"] for call in message.get("tool_calls") or []]
    return message["role"], content_text(message.get("content")), image_urls([message]), functions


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
    """Returns a message's content as one string, with a mark for each image. It may be a string, None or parts."""
    if not isinstance(content, list):
        return content or ""
    texts = []
    for part in content:
        if is_image_part(part):
            texts.append(IMAGE_MARKER)
        elif part.get("type") in ("text", None):
            texts.append(part["text"])
        else:
            raise InputError(f'a prompt holds content of type "{part["type"]}". Only text and images are supported.')
    return "".join(texts)


def with_added_text(message: Json, text: str) -> Json:
    """Returns the message with this text after its content."""
    if isinstance(message["content"], list):
        return message | {"content": [*message["content"], {"type": "text", "text": text}]}
    return message | {"content": content_text(message["content"]) + text}
