"""This module converts between chat messages and token ids, with the model's own chat template.

What the model has sampled is never tokenized again. A later turn's prompt is the earlier turn's ids, followed by the
ids of what the template puts after a reply.
"""

import json
import os
import re
import sys
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path

from jinja2 import TemplateError

from orchestrator.generation.chat_messages import (
    content_text,
    ends_with_prefill,
    for_template,
    is_plain_text,
    same_message,
)
from orchestrator.generation.tool_calls import as_plain_chat, parse_calls
from orchestrator.generation.turn_tokens import PLACEHOLDER_REPLY, REPLY_MARKER, TurnTokens
from orchestrator.worker.protocol import Json, Reply, TurnRequest
from rl_core.errors import InputError

PROMPT_TAIL_TOKENS = 12  # in which to look for a <think> that the template has opened


def import_transformers_without_torch() -> None:
    """transformers imports torch if it can find it, which costs seconds and memory that a tokenizer does not need."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # "PyTorch was not found"
    sys.modules["torch"] = None  # type: ignore[assignment]
    from transformers import AutoTokenizer  # noqa: F401

    del sys.modules["torch"]


class ChatTemplate:
    """Renders prompts and SFT's replies to token ids, and parses sampled ids into a message.

    Throughout, `thinking` is the template's `enable_thinking` switch, and None leaves that at its default.
    """

    def __init__(self, model_dir: str, trust_remote_code: bool = False) -> None:
        from transformers import AutoTokenizer

        self._tokenizer = AutoTokenizer.from_pretrained(model_dir, trust_remote_code=trust_remote_code)
        # A group's rollouts all ask for one prompt.
        self._cached_prompt_ids = lru_cache(maxsize=256)(self._prompt_ids_from_json)

        template = str(self._tokenizer.chat_template)
        self.has_thinking_switch = "enable_thinking" in template
        # For other models, <think> is text that the environment asked for and will parse itself.
        self.has_reasoning = "</think>" in template or "<think>" in template
        self._has_native_tools = _has_known_tool_format(template)

        eos_id = self._tokenizer.eos_token_id
        self._eos_ids = [] if eos_id is None else [eos_id]
        stated_stop_ids = self._eos_ids + _generation_stop_ids(Path(model_dir))
        self._turn_tokens = TurnTokens(self._tokenizer, self._render_unescaped, stated_stop_ids)
        self.stop_ids = self._turn_tokens.stop_ids

    def text_ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)

    @property
    def vocabulary_size(self) -> int:
        return len(self._tokenizer)

    def text_after_reply(self, before: list[Json], after: list[Json], tools: list[Json], thinking: bool | None) -> str:
        """Returns what the template writes after the reply that stands between these messages."""
        text = self._render([*before, PLACEHOLDER_REPLY, *after], tools, thinking)
        _, _, suffix = text.partition(REPLY_MARKER)
        return suffix

    # From messages to a prompt

    def prompt_ids(
        self, request: TurnRequest, history: Sequence[tuple[TurnRequest, Reply]], thinking: bool | None
    ) -> list[int]:
        """Returns the prompt of a rollout's next turn. If the messages extend an earlier turn, so do the ids."""
        for earlier, reply in reversed(history):
            if _extends(request, earlier, reply):
                suffix_ids = self._ids_after_reply(request, earlier, reply, thinking)
                if suffix_ids:
                    return reply.prompt_ids + reply.sampled_ids + suffix_ids

        allow_prefill = True
        if history:
            _, last_reply = history[-1]
            # The model's own last reply is a finished turn, and not the start of one.
            allow_prefill = not same_message(last_reply.message, request.messages[-1])
        return self._cached_prompt_ids(json.dumps([request.messages, request.tools, thinking, allow_prefill]))

    def _prompt_ids_from_json(self, arguments: str) -> list[int]:
        """Renders a prompt afresh. Its arguments come as JSON, which the cache can hash."""
        messages, tools, thinking, allow_prefill = json.loads(arguments)
        if is_plain_text(messages):
            return self.text_ids(self._render(messages, tools, thinking))
        if allow_prefill and ends_with_prefill(messages):
            return self._turn_tokens.encode(self._render_prefill(messages, tools, thinking))
        return self._turn_tokens.encode(self._render(messages, tools, thinking))

    def _ids_after_reply(
        self, request: TurnRequest, earlier: TurnRequest, reply: Reply, thinking: bool | None
    ) -> list[int]:
        """Returns the ids that the template puts between a reply and the next, or none if that cannot be told."""
        before = earlier.messages[:-1] if ends_with_prefill(earlier.messages) else earlier.messages
        after = request.messages[len(earlier.messages) + 1 :]
        ids = self._turn_tokens.encode(self.text_after_reply(before, after, request.tools, thinking))
        if reply.sampled_ids[-1] in self.stop_ids:  # the model closed its turn itself
            stop = self._first_stop(ids)
            if stop is not None and not self.decode(ids[:stop]).strip():
                return ids[stop + 1 :]
        return ids

    # From sampled ids to a message

    def parse_reply(self, request: TurnRequest, prompt_ids: list[int], sampled_ids: list[int]) -> Json:
        """Returns the message that the environment sees, with reasoning and tool calls apart from the content.

        A stop token is removed, but a stop string stays.
        """
        if sampled_ids[-1] in self.stop_ids:
            sampled_ids = sampled_ids[:-1]
        text = self.decode(sampled_ids)
        message: Json = {"role": "assistant"}

        thinking_block = ""
        if self.has_reasoning:
            opening = self._open_thinking_block(request, prompt_ids)
            if opening or _starts_thinking(text):
                reasoning, closing_tag, rest = text.partition("</think>")
                message["reasoning_content"] = reasoning.lstrip().removeprefix("<think>").strip()
                text = rest.lstrip()
                if closing_tag and request.keeps_thinking:  # reasoning that was cut off must never pass for an answer
                    whitespace = rest.removesuffix(text)
                    thinking_block = (opening + reasoning).lstrip() + closing_tag + whitespace

        calls: list[Json] = []
        if request.tools:
            text, calls = parse_calls(text, request.tools)
        message["content"] = thinking_block + text
        if calls:
            message["tool_calls"] = [
                _openai_tool_call(f"call_{len(request.messages)}_{number}", call) for number, call in enumerate(calls)
            ]
        return message

    def _open_thinking_block(self, request: TurnRequest, prompt_ids: list[int]) -> str:
        """Returns the part of the thinking block that the prompt holds, if it ends within one."""
        if ends_with_prefill(request.messages):
            prefill = content_text(request.messages[-1]["content"])
            if _starts_thinking(prefill) and "</think>" not in prefill:
                return prefill
        opening = re.search(r"<think>\s*$", self.decode(prompt_ids[-PROMPT_TAIL_TOKENS:]))
        return opening.group() if opening else ""

    # From a written reply to the ids that SFT trains on

    def tokenize_reply(
        self, before: list[Json], reply: Json, tools: list[Json], thinking: bool | None, allow_prefill: bool = False
    ) -> tuple[list[int], list[int]]:
        """Returns the prompt's ids, and those that the model would sample to give this reply and end its turn."""
        if not self._tokenizer.chat_template or is_plain_text(before):
            prompt = "".join(content_text(message["content"]) for message in before)
            reply_ids = self._tokenizer.encode(content_text(reply["content"]), add_special_tokens=False)
            return self.text_ids(prompt), reply_ids + self._eos_ids

        if allow_prefill and ends_with_prefill(before):
            prompt = self._render_prefill(before, tools, thinking)
            text = self._turn_tokens.escape(content_text(reply["content"]))
            text += self._end_of_turn(before[:-1], tools, thinking)
        else:
            prompt = self._render(before, tools, thinking)
            text = self._render_reply(prompt, before, reply, tools, thinking)

        prompt_ids = self._turn_tokens.encode(prompt)
        reply_ids = self._turn_tokens.encode(text)
        stop = self._first_stop(reply_ids)
        if stop is None:
            return prompt_ids, reply_ids + self._eos_ids
        return prompt_ids, reply_ids[: stop + 1]

    def _render_reply(
        self, prompt: str, before: list[Json], reply: Json, tools: list[Json], thinking: bool | None
    ) -> str:
        """Returns the text that follows the prompt: the reply, and the end of its turn."""
        conversation = self._render([*before, reply], tools, thinking, add_generation_prompt=False)
        escaped = self._turn_tokens.escape(for_template(reply))
        content = escaped["content"]
        reasoning = escaped.get("reasoning_content", "")

        if conversation.startswith(prompt):
            text = conversation.removeprefix(prompt)
            parts = [reasoning, *re.split("</?think>", content)]
            if all(part.strip() in text for part in parts):
                return text

        # The template writes a past reply otherwise than it was sampled, as by dropping its reasoning.
        if reply.get("tool_calls"):
            raise InputError("the template rewrites past replies, so the text of a tool call is unknown")
        text = f"<think>\n{reasoning}\n</think>\n\n{content}" if reasoning else content
        if prompt.rstrip().endswith("<think>"):  # the prompt has opened the block, so the reply only closes it
            without_opening = text.lstrip().removeprefix("<think>").lstrip()
            text = without_opening if "</think>" in text else f"</think>\n\n{text}"
        return text + self._end_of_turn(before, tools, thinking)

    def _end_of_turn(self, before: list[Json], tools: list[Json], thinking: bool | None) -> str:
        """Returns what the template writes after a reply."""
        text = self._render([*before, PLACEHOLDER_REPLY], tools, thinking, add_generation_prompt=False)
        _, _, ending = text.partition(REPLY_MARKER)
        return ending

    # Applying the template

    def _render_prefill(self, messages: list[Json], tools: list[Json], thinking: bool | None) -> str:
        """Renders a chat whose last message the model is to continue."""
        *before, last = messages
        prefill = content_text(last["content"])
        if self.has_reasoning and _starts_thinking(prefill):
            # The prefill's thinking block takes the place of any that the template opens.
            prompt = self._render(before, tools, thinking)
            return re.sub(r"<think>\s*(</think>\s*)?$", "", prompt) + self._turn_tokens.escape(prefill)
        marked = last | {"content": prefill + REPLY_MARKER}
        text = self._render([*before, marked], tools, thinking, add_generation_prompt=False)
        prompt, _, _ = text.partition(REPLY_MARKER)
        return prompt

    def _render(
        self, messages: list[Json], tools: list[Json], thinking: bool | None, add_generation_prompt: bool = True
    ) -> str:
        """Returns a chat as text for `TurnTokens.encode`, in which no message can open or end a turn."""
        messages = [for_template(message) for message in messages]
        if is_plain_text(messages):
            return "".join(message["content"] for message in messages)
        escape = self._turn_tokens.escape
        return self._apply_template(escape(messages), escape(tools), thinking, add_generation_prompt)

    def _apply_template(
        self, messages: list[Json], tools: list[Json], thinking: bool | None, add_generation_prompt: bool
    ) -> str:
        if not self._tokenizer.chat_template:
            raise InputError("the model has no chat template, and the prompts are chats. Use an instruct model.")
        if not self._has_native_tools:
            messages = as_plain_chat(messages, tools)
            tools = []
        switches = {} if thinking is None else {"enable_thinking": thinking}
        render = partial(
            self._tokenizer.apply_chat_template,
            tools=tools or None,
            add_generation_prompt=add_generation_prompt,
            tokenize=False,
            **switches,
        )
        try:
            return render(messages)
        except TemplateError:
            if [message["role"] for message in messages[:2]] != ["system", "user"]:
                raise
        # Some templates, such as Gemma 2's, have no system role.
        system, user, *rest = messages
        merged = user | {"content": f"{system['content']}\n\n{user['content']}"}
        return render([merged, *rest])

    def _render_unescaped(self, messages: list[Json], add_generation_prompt: bool) -> str:
        """Applies the template as it is, so that `TurnTokens` can find out which tokens it uses."""
        messages = [for_template(message) for message in messages]
        return self._tokenizer.apply_chat_template(
            messages, add_generation_prompt=add_generation_prompt, tokenize=False
        )

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def _first_stop(self, ids: list[int]) -> int | None:
        """Returns the position of the first token that ends a turn."""
        for position, token in enumerate(ids):
            if token in self.stop_ids:
                return position
        return None


def _extends(request: TurnRequest, earlier: TurnRequest, reply: Reply) -> bool:
    """Tells whether a request is an earlier one, followed by its reply and by further messages."""
    prefix = [*earlier.messages, reply.message]
    if request.tools != earlier.tools or len(request.messages) <= len(prefix):
        return False
    return all(map(same_message, prefix, request.messages))


def _starts_thinking(text: str) -> bool:
    return text.lstrip().startswith("<think>")


def _has_known_tool_format(template: str) -> bool:
    """Tells whether the template teaches the model a way of calling tools that `parse_calls` can read."""
    like_qwen = "<tool_call>" in template and "<arg_key>" not in template
    like_llama = "ipython" in template
    return "tools" in template and (like_qwen or like_llama)


def _openai_tool_call(call_id: str, call: Json) -> Json:
    arguments = json.dumps(call["arguments"], ensure_ascii=False)
    return {"id": call_id, "type": "function", "function": {"name": call["name"], "arguments": arguments}}


def _generation_stop_ids(model_dir: Path) -> list[int]:
    """A chat model often ends its turn with another token than the tokenizer's end of text."""
    path = model_dir / "generation_config.json"
    if not path.exists():
        return []
    stated = json.loads(path.read_text()).get("eos_token_id")
    ids = stated if isinstance(stated, list) else [stated]
    return [token for token in ids if token is not None]
