"""The tokens with which a chat template opens and ends turns, and how a message's text is kept from spelling them."""

import re
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from orchestrator.worker.protocol import Json

REPLY = f"reply{uuid.uuid4().hex}"  # stands for a reply while the template is asked what follows one
BREAK = f"break{uuid.uuid4().hex}"  # in a rendered prompt: no token may span this place
OTHER_TAGS = re.compile("think|tool_call|tool_response", re.IGNORECASE)  # they mark a part of a turn

QUESTION, ANSWER = {"role": "user", "content": "a"}, {"role": "assistant", "content": REPLY}
CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": "{}"}}
CHATS: list[list[Json]] = [
    [QUESTION, ANSWER, QUESTION],
    [{"role": "system", "content": "a"}, QUESTION],
    [QUESTION, ANSWER | {"tool_calls": [CALL]}, {"role": "tool", "content": "a", "tool_call_id": CALL["id"]}],
]

Render = Callable[[list[Json], bool], str]  # the messages, and whether the assistant's turn is opened after them


class TurnTokens:
    def __init__(self, tokenizer: Any, render: Render, stop_ids: Iterable[int]) -> None:
        """`stop_ids` are those that the model's files state. A template may end its turns with another token."""
        self._tokenizer = tokenizer
        tags = {
            token: str(tag)
            for token, tag in tokenizer.added_tokens_decoder.items()
            if len(str(tag).strip()) > 1 and not OTHER_TAGS.search(str(tag))
        }
        stops, used = set(stop_ids), set[int]()
        with suppress(Exception):  # there may be no template, or it may refuse such a chat
            after_reply = render([QUESTION, ANSWER], False).partition(REPLY)[2].strip()
            stops.update(token for token, tag in tags.items() if after_reply.startswith(tag))
        for chat in CHATS:
            with suppress(Exception):
                used.update(self._ids(render(chat, True)))
        self.stop_ids = sorted(stops)
        spellings = sorted((tags[token] for token in tags.keys() & (used | stops)), key=len, reverse=True)
        self._spelling = re.compile("|".join(map(re.escape, spellings)) or "(?!)")

    def escape(self, value: Any) -> Any:
        """Puts a BREAK into each turn token that a text spells, in lists and tables too."""
        if isinstance(value, str):
            return self._spelling.sub(lambda found: found[0][0] + BREAK + found[0][1:], value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(inner) for key, inner in value.items()}
        return [self.escape(inner) for inner in value] if isinstance(value, list) else value

    def encode(self, text: str) -> list[int]:
        """Tokenizes a rendered chat. What was escaped in it becomes ordinary tokens."""
        first, *others = text.split(BREAK)
        ids = self._ids(first)
        for piece in others:
            # After a newline, since SentencePiece would put a space before a text of its own.
            ids += self._ids(f"\n{piece}")[len(self._ids("\n")) :]
        return ids

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)
