"""This module turns the text that a model has sampled into a message, with its reasoning and its tool calls apart."""

import json
import re

from orchestrator.chat.dialects import TaggedDialect
from orchestrator.chat.families import THINK, THINKING_TAGS, ThinkingTags
from orchestrator.chat.messages import content_text, ends_with_prefill
from orchestrator.worker.protocol import Json, TurnRequest


def thinking_tags_of(template: str) -> ThinkingTags | None:
    """For a model whose template has none, <think> is text that the environment asked for and will parse itself."""
    if THINK.closing in template:
        return THINK
    return next((tags for tags in THINKING_TAGS if tags.opening in template), None)


class ReplyReader:
    """Reads the replies of one model."""

    def __init__(self, tags: ThinkingTags | None, dialect: TaggedDialect) -> None:
        self._tags = tags
        self._dialect = dialect

    def read(self, request: TurnRequest, end_of_prompt: str, text: str, is_cut_off: bool) -> Json:
        """Returns the message that the environment sees."""
        message: Json = {"role": "assistant"}
        thinking_block = ""
        if tags := self._tags:
            opening = _open_thinking_block(tags, request, end_of_prompt)
            if opening or text.lstrip().startswith(tags.opening):
                reasoning, closing_tag, rest = text.partition(tags.closing)
                message["reasoning_content"] = reasoning.lstrip().removeprefix(tags.opening).strip()
                text = rest.lstrip()
                if closing_tag and request.keeps_thinking:  # reasoning that was cut off must never pass for an answer
                    thoughts = (opening + reasoning).lstrip().removeprefix(tags.opening)
                    thinking_block = THINK.opening + thoughts + THINK.closing + rest.removesuffix(text)

        text, calls = self._dialect.read(text, request.tools, is_cut_off)
        message["content"] = thinking_block + text
        if calls:
            message["tool_calls"] = [
                _openai_tool_call(len(request.messages), number, call) for number, call in enumerate(calls)
            ]
        return message


def _open_thinking_block(tags: ThinkingTags, request: TurnRequest, end_of_prompt: str) -> str:
    """Returns the part of the thinking block that the prompt holds, if it ends within one."""
    if ends_with_prefill(request.messages):
        prefill = content_text(request.messages[-1]["content"])
        if prefill.lstrip().startswith(tags.opening) and tags.closing not in prefill:
            return prefill
    opening = re.search(rf"{re.escape(tags.opening)}\s*$", end_of_prompt)
    return opening.group() if opening else ""


def _openai_tool_call(position: int, number: int, call: Json) -> Json:
    call_id = f"c{position:05x}{number:03x}"  # Mistral's templates take only nine letters and digits
    arguments = json.dumps(call["arguments"], ensure_ascii=False)
    return {"id": call_id, "type": "function", "function": {"name": call["name"], "arguments": arguments}}
