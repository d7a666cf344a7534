"""This module finds the tokens of a prompt that the environment has just written, without the template's own."""

import re
from bisect import bisect_left, bisect_right

from orchestrator.chat.template import ChatTemplate
from orchestrator.chat.turn_tokens import REPLY_MARKER, TOKEN_BREAK
from orchestrator.worker.protocol import Reply, TurnRequest
from rl_core.images.store import image_urls
from rl_core.prefixes import common_prefix_length


def environment_spans(
    chat: ChatTemplate, request: TurnRequest, prompt_ids: list[int], last_reply: Reply, thinking: bool | None
) -> list[tuple[int, int, bool]]:
    """Returns the start and the end of each message's body since the last reply, and whether a tool wrote it."""
    replies = [index for index, message in enumerate(request.messages) if message["role"] == "assistant"]
    if not replies:  # the environment has begun a new chat
        return []
    before = request.messages[: replies[-1]]
    reply = request.messages[replies[-1]]
    new_messages = request.messages[replies[-1] + 1 :]
    if image_urls(new_messages):  # the model cannot be taught to write an image
        return []

    # With a marker for each body, the template shows what it writes around them.
    marked = [message | {"content": REPLY_MARKER} for message in new_messages]
    frame = chat.text_after_reply(before, reply, marked, request.tools, thinking).split(REPLY_MARKER)
    text = chat.text_after_reply(before, reply, new_messages, request.tools, thinking).replace(TOKEN_BREAK, "")
    bodies = re.fullmatch("(.*?)".join(map(re.escape, frame)), text, re.DOTALL)
    if not bodies or not new_messages or len(bodies.groups()) != len(new_messages):
        return []

    offset = common_prefix_length(last_reply.prompt_ids, prompt_ids)
    ids = prompt_ids[offset:]
    decoded = chat.decode(ids)
    if not decoded.endswith(text[bodies.start(1) :]):
        return []
    shift = len(decoded) - len(text)

    spans = []
    for number, message in enumerate(new_messages, 1):
        if bodies[number]:
            start, end = _tokens_of(chat, ids, bodies.start(number) + shift, bodies.end(number) + shift)
            spans.append((offset + start, offset + end, message["role"] == "tool"))
    return spans


def _tokens_of(chat: ChatTemplate, ids: list[int], first_character: int, end_character: int) -> tuple[int, int]:
    """Returns the range of the tokens that hold any of these characters. One character may take several tokens."""

    def characters_in(count: int) -> int:
        return len(chat.decode(ids[:count]))

    counts = range(len(ids) + 1)
    start = bisect_right(counts, first_character, key=characters_in) - 1
    reaching_the_end = bisect_left(counts, end_character, key=characters_in)
    within_the_end = bisect_right(counts, end_character, key=characters_in) - 1
    return start, max(reaching_the_end, within_the_end)
