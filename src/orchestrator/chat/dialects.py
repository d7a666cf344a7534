"""A dialect is how one chat template is offered tools, and how its model's calls are read.

A family is never told by its name. The template writes a sample call, and the format that reads it back is its own.
"""

import json
from dataclasses import dataclass
from itertools import product
from typing import Any

from orchestrator.chat.families import CALL_FORMATS, CallFormat
from orchestrator.chat.tool_calls import as_plain_chat, parse_calls, with_instructions
from orchestrator.chat.turn_tokens import REPLY_MARKER
from orchestrator.worker.protocol import Json

_ARGUMENTS = {"count": 3, "text": "some words"}
_PROPERTIES = {"count": {"type": "integer", "description": "A."}, "text": {"type": "string", "description": "B."}}
_DESCRIPTION = "This describes the sample."
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": ["count"]}
_TOOL = {"type": "function", "function": {"name": "sample_tool", "description": _DESCRIPTION, "parameters": _SCHEMA}}
_CALL = {"name": "sample_tool", "arguments": _ARGUMENTS}


class TaggedDialect:
    """Qwen's and Llama's templates offer the tools themselves, and their calls are read by `parse_calls`."""

    stop_tokens: tuple[str, ...] = ()
    call_stop = ""
    past_turn_end = ""
    shows_calls_in_results = False  # whether what follows a reply depends on its calls
    is_foreign = False  # whether the template has a format of its own, which we cannot read

    def for_template(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        return messages, tools

    def read(self, text: str, tools: list[Json], is_cut_off: bool) -> tuple[str, list[Json]]:
        """Returns a reply's content, and each call's name and arguments. A malformed call stays text."""
        return parse_calls(text, tools) if tools else (text, [])


@dataclass
class TaughtDialect(TaggedDialect):
    """A template without tools gets them as ordinary text, in Qwen's format."""

    is_foreign: bool = False

    def for_template(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        return as_plain_chat(messages, tools), []


class FamilyDialect(TaggedDialect):
    """Reads calls with a response template: the tokenizer's own, or one of `families.py`."""

    shows_calls_in_results = True

    def __init__(self, tokenizer: Any, calls: CallFormat, arguments_as_text: bool, empty_content: str | None) -> None:
        """The last two say how the template wants a past call: templates differ in what they take."""
        self._tokenizer = tokenizer
        self._format = calls
        self._arguments_as_text = arguments_as_text
        self._empty_content = empty_content
        self.describes_tools = True
        self.call_stop = calls.call_stop
        self.stop_tokens = (calls.call_stop, *calls.other_stops)
        self.past_turn_end = calls.past_turn_end

    def for_template(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        messages = [self._respelled(message) for message in messages]
        if tools and not self.describes_tools:
            return with_instructions(messages, tools, self._format.example), []
        return messages, tools

    def read(self, text: str, tools: list[Json], is_cut_off: bool) -> tuple[str, list[Json]]:
        may_call = bool(tools) and not is_cut_off  # the parser would take half a call for a whole one
        if not (may_call or self._format.has_channels):
            return text, []
        try:
            message = self._tokenizer.parse_response(text, self._format.response_template, prefix="", tools=tools)
            calls = [_checked_call(call["function"]) for call in message.get("tool_calls") or []]
        except (ValueError, LookupError, TypeError, RecursionError):
            return text, []
        tag = self._format.argument_tag
        if tag and text.count(tag) != sum(len(call["arguments"]) for call in calls):
            return text, []
        if not (calls or self._format.has_channels):
            return text, []
        return (message.get("content") or "").strip(), calls if may_call else []

    def _respelled(self, message: Json) -> Json:
        if "tool_calls" in message:
            message = message | {"content": message["content"] or self._empty_content}
            if self._arguments_as_text:
                message["tool_calls"] = [_with_arguments_as_text(call) for call in message["tool_calls"]]
            if message["content"]:  # gpt-oss has one place for either
                return message
        return {self._format.renamed.get(key, key): value for key, value in message.items()}


def choose_dialect(tokenizer: Any, stop_tokens: list[str]) -> TaggedDialect:
    """`stop_tokens` are the texts of those that end a turn."""
    template = str(tokenizer.chat_template)
    like_qwen = "<tool_call>" in template and "<arg_key>" not in template
    if "tools" in template and (like_qwen or "ipython" in template):
        return TaggedDialect()
    if "tool_calls" not in template:
        return TaughtDialect()

    formats = list(CALL_FORMATS)
    if getattr(tokenizer, "response_template", None):
        formats.append(CallFormat(tokenizer.response_template))
    for arguments_as_text, empty_content in product([False, True], ["", None]):
        for calls in formats:
            dialect = FamilyDialect(tokenizer, calls, arguments_as_text, empty_content)
            preamble, _, reply = _render_sample(tokenizer, dialect).partition(REPLY_MARKER)
            dialect.describes_tools = _DESCRIPTION in preamble
            can_offer_tools = dialect.describes_tools or calls.example
            if can_offer_tools and _reads_sample(dialect, reply, stop_tokens):
                return dialect
    return TaughtDialect(is_foreign=True)


def _render_sample(tokenizer: Any, dialect: FamilyDialect) -> str:
    call = {"id": "c00000000", "type": "function", "function": _CALL}
    reply = {"role": "assistant", "content": "", "tool_calls": [call]}
    messages, tools = dialect.for_template([{"role": "user", "content": REPLY_MARKER}, reply], [_TOOL])
    try:
        return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
    except Exception:  # a template may raise anything at a message in another form than it expects
        return ""


def _reads_sample(dialect: FamilyDialect, reply: str, stop_tokens: list[str]) -> bool:
    before, name, after = reply.partition("sample_tool")
    for stop in filter(None, [*stop_tokens, *dialect.stop_tokens]):
        after, _, _ = after.partition(stop)
    _, calls = dialect.read(before + name + after, [_TOOL], is_cut_off=False)
    return calls == [_CALL]


def _checked_call(function: Json) -> Json:
    """Raises ValueError unless the arguments are an object that is all text. JSON can spell half a character."""
    if not isinstance(function["name"], str) or not isinstance(function["arguments"], dict):
        raise ValueError("it is no call")
    json.dumps(function, ensure_ascii=False).encode()
    return {"name": function["name"], "arguments": function["arguments"]}


def _with_arguments_as_text(call: Json) -> Json:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
