"""This module finds the tokens with which a chat template opens and ends turns, such as <|im_end|>.

It also keeps a message's text from spelling one of them, which would let a tool's output forge a turn.
"""

import re
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from orchestrator.worker.protocol import Json

REPLY_MARKER = f"reply{uuid.uuid4().hex}"  # stands for a reply while the template is asked what follows one
TOKEN_BREAK = f"break{uuid.uuid4().hex}"  # in a rendered prompt: no token may span this place
IMAGE_MARKER = f"image{uuid.uuid4().hex}"  # stands for an image in a message's text
WITHIN_TURN_TAGS = re.compile("think|tool_call|tool_response", re.IGNORECASE)  # they mark a part of a turn
MATCHES_NOTHING = "(?!)"

PLACEHOLDER_REPLY: Json = {"role": "assistant", "content": REPLY_MARKER}
_QUESTION = {"role": "user", "content": "a"}
_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": "{}"}}
_TOOL_RESULT = {"role": "tool", "content": "a", "tool_call_id": _CALL["id"]}
# Between them these chats have every role, so rendering them shows every turn token.
SAMPLE_CHATS: list[list[Json]] = [
    [_QUESTION, PLACEHOLDER_REPLY, _QUESTION],
    [{"role": "system", "content": "a"}, _QUESTION],
    [_QUESTION, PLACEHOLDER_REPLY | {"tool_calls": [_CALL]}, _TOOL_RESULT],
]

Render = Callable[[list[Json], bool], str]  # takes the messages, and `add_generation_prompt`


class TurnTokens:
    """Knows a template's turn tokens, and tokenizes a chat so that only the template can produce them."""

    def __init__(self, tokenizer: Any, render: Render, stop_ids: Iterable[int], reserved_ids: Iterable[int]) -> None:
        """No text may spell the `reserved_ids` either, such as an image's placeholder."""
        self._tokenizer = tokenizer
        tags = _candidate_tags(tokenizer)
        turn_ids = self._ids_in_sample_chats(render).union(stop_ids, reserved_ids)
        spellings = [tag for token, tag in tags.items() if token in turn_ids]
        spellings.sort(key=len, reverse=True)
        self._spelling = re.compile("|".join(map(re.escape, spellings)) or MATCHES_NOTHING)

    def escape(self, value: Any) -> Any:
        """Puts a TOKEN_BREAK into each turn token that a text spells, also within lists and dicts."""
        if isinstance(value, str):
            return self._spelling.sub(_break_after_first_character, value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self.escape(inner) for inner in value]
        return value

    def encode(self, text: str) -> list[int]:
        """Tokenizes a rendered chat. What was escaped in it becomes ordinary tokens."""
        first, *others = text.split(TOKEN_BREAK)
        ids = self._ids(first)
        for piece in others:
            # The piece follows a newline, since SentencePiece would put a space before a text of its own.
            newline_length = len(self._ids("\n"))
            ids += self._ids(f"\n{piece}")[newline_length:]
        return ids

    def _ids_in_sample_chats(self, render: Render) -> set[int]:
        ids: set[int] = set()
        for chat in SAMPLE_CHATS:
            with suppress(Exception):  # there may be no template, or it may refuse such a chat
                ids.update(self._ids(render(chat, True)))
        return ids

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)


def _candidate_tags(tokenizer: Any) -> dict[int, str]:
    """Returns the text of each added token that could open or end a turn, by its id."""
    tags = {}
    for token, added_token in tokenizer.added_tokens_decoder.items():
        tag = str(added_token)
        if len(tag.strip()) > 1 and not WITHIN_TURN_TAGS.search(tag):
            tags[token] = tag
    return tags


def end_of_turn_ids(tokenizer: Any, ending: str) -> list[int]:
    """Returns the tag with which `ending`, the text that the template writes after a reply, begins."""
    return [token for token, tag in _candidate_tags(tokenizer).items() if ending.startswith(tag)]


def _break_after_first_character(match: re.Match[str]) -> str:
    tag = match.group()
    return tag[0] + TOKEN_BREAK + tag[1:]
