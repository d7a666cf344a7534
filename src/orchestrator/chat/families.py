"""Says how each family of models writes its reasoning and its tool calls. To support another, add it here.

A call is described by a response template, which transformers' `parse_response` reads.
Qwen's and Llama's calls are read in `tool_calls.py`, which also takes them in the forms that small models get wrong.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.worker.protocol import Json


class ThinkingTags(NamedTuple):
    opening: str
    closing: str


THINK = ThinkingTags("<think>", "</think>")
# A template is taken to use the first of these that it spells.
THINKING_TAGS = [
    ThinkingTags("<|channel|>analysis<|message|>", "<|end|>"),  # gpt-oss
    ThinkingTags("<|channel>thought", "<channel|>"),  # Gemma 4
    ThinkingTags("[THINK]", "[/THINK]"),  # Mistral
    THINK,
]


@dataclass(frozen=True)
class CallFormat:
    """Describes one family's tool calls."""

    response_template: Json
    call_stop: str = ""  # the token that ends a turn with calls, if that is not the usual one
    other_stops: tuple[str, ...] = ()
    past_turn_end: str = ""  # the token that the template writes in the place of a past turn's stop token
    example: str = ""  # of a call, for templates that do not describe the tools themselves
    argument_tag: str = ""  # that opens each argument, where the parser would skip one that is malformed
    has_channels: bool = False  # whether even a plain reply has markup around it
    renamed: dict[str, str] = field(default_factory=dict)  # keys of a message that the template spells otherwise


_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_NAME = r"(?P<name>[\w.-]+)"


def _response(calls: Json, **other_fields: Any) -> Json:
    """Returns a response template in which all that is no call is content. It is never given a prompt to search."""
    fields = {"content": {"repeats": True, "join": "\n"}, "tool_calls": {"repeats": True, "transform": _CALL} | calls}
    return {"start_anchor_pattern": r"\Z", "fields": fields | other_fields}


def _tagged_arguments(pattern: str) -> Json:
    """The values are text, and the tool's schema says which of them are numbers or objects."""
    return {"content": "xml-inline", "content_args": {"tag_pattern": pattern}}


GLM = CallFormat(
    _response(
        {"open_pattern": rf"<tool_call>\s*{_NAME}\s*(?=<arg_key>|</tool_call>)", "close": "</tool_call>"}
        | _tagged_arguments(r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>")
    ),
    argument_tag="<arg_key>",
    call_stop="<|observation|>",
    other_stops=("<|user|>",),
)

_DEEPSEEK_OPENING = "(?:<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>"
_DEEPSEEK_CLOSING = "<｜tool▁call▁end｜>(?:<｜tool▁calls▁end｜>)?"
DEEPSEEK_V3 = CallFormat(  # and R1
    _response(
        {
            "open_pattern": rf"{_DEEPSEEK_OPENING}function<｜tool▁sep｜>{_NAME}\s*```json",
            "close_pattern": rf"```\s*{_DEEPSEEK_CLOSING}",
            "content": "json",
        }
    ),
    example="<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n"
    '```json\n{"an argument": "its value"}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>',
)
DEEPSEEK_V3_1 = CallFormat(
    _response(
        {
            "open_pattern": f"{_DEEPSEEK_OPENING}{_NAME}<｜tool▁sep｜>",
            "close_pattern": _DEEPSEEK_CLOSING,
            "content": "json",
        }
    ),
    example="<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>NAME<｜tool▁sep｜>"
    '{"an argument": "its value"}<｜tool▁call▁end｜><｜tool▁calls▁end｜>',
)
DEEPSEEK_V4 = CallFormat(  # and V3.2
    _response(
        {
            "open_pattern": rf'(?:<｜DSML｜ ?\w*calls>\s*)?<｜DSML｜ ?invoke name="{_NAME}">',
            "close_pattern": r"</｜DSML｜ ?invoke>(?:\s*</｜DSML｜ ?\w*calls>)?",
        }
        | _tagged_arguments(r'<｜DSML｜ ?parameter name="(?P<key>[^"]*)"[^>]*>(?P<value>.*?)</｜DSML｜ ?parameter>')
    ),
    argument_tag='parameter name="',
)

GEMMA_4 = CallFormat(
    _response(
        {
            "open_pattern": rf"<\|tool_call>call:{_NAME}(?=\{{)",
            "close": "<tool_call|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        }
    ),
    call_stop="<|tool_response>",
)

MISTRAL = CallFormat(
    _response(
        {
            "open_pattern": rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            "content": "json",
        }
    )
)
MISTRAL_LIST = CallFormat(  # Mistral 7B v0.3, Nemo and Small 3 write all calls as one list
    _response(
        {
            "open": "[TOOL_CALLS]",
            "content": "json",
            "repeats": False,
            "transform_each": True,
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
        }
    )
)

GPT_OSS = CallFormat(
    _response(
        # The recipient stands before the channel's name, or after it.
        {"open_pattern": rf"to=functions\.{_NAME}(?:(?!<\|message\|>).)*<\|message\|>", "content": "json"},
        content={
            "open_pattern": r"<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>\w+)?<\|message\|>",
            "close": "<|end|>",
            "repeats": True,
            "join": "\n",
        },
        thinking={"open": "<|channel|>analysis<|message|>", "close": "<|end|>", "repeats": True, "join": "\n"},
    ),
    call_stop="<|call|>",
    past_turn_end="<|end|>",
    has_channels=True,
    renamed={"reasoning_content": "thinking"},
)

CALL_FORMATS = [GLM, DEEPSEEK_V3, DEEPSEEK_V3_1, DEEPSEEK_V4, GEMMA_4, MISTRAL, MISTRAL_LIST, GPT_OSS]
