"""Between chat messages and token ids."""

import json
import os
import re
import sys
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from orchestrator.generation import tool_calls as tool_text
from orchestrator.generation.turn_tokens import REPLY, TurnTokens
from orchestrator.worker.protocol import Json, Reply, TurnRequest
from rl_core.errors import InputError


def import_transformers_without_torch() -> None:
    """transformers imports torch if it can find it, which costs seconds and memory that a tokenizer does not need."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # "PyTorch was not found"
    sys.modules["torch"] = None  # type: ignore[assignment]
    from transformers import AutoTokenizer  # noqa: F401

    del sys.modules["torch"]


class ChatTemplate:
    def __init__(self, model_dir: str, trust_remote_code: bool = False) -> None:
        from transformers import AutoTokenizer

        self._tokenizer = AutoTokenizer.from_pretrained(model_dir, trust_remote_code=trust_remote_code)
        self._encode = lru_cache(maxsize=256)(self._encode_json)  # a group's rollouts all ask for one prompt
        self._eos = [each for each in [self._tokenizer.eos_token_id] if each is not None]
        template = str(self._tokenizer.chat_template)
        self.has_thinking_switch = "enable_thinking" in template
        # For other models, <think> is text that the environment asked for and will parse itself.
        self.thinks = "</think>" in template or "<think>" in template
        qwen, llama = "<tool_call>" in template and "<arg_key>" not in template, "ipython" in template
        self._has_tools = "tools" in template and (qwen or llama)
        self._turn_tokens = TurnTokens(
            self._tokenizer,
            lambda messages, to_answer: self._tokenizer.apply_chat_template(
                list(map(_for_template, messages)), add_generation_prompt=to_answer, tokenize=False
            ),
            {*self._eos, *_generation_stop_ids(Path(model_dir))} - {None},
        )
        self.stop_ids = self._turn_tokens.stop_ids

    def prompt_ids(
        self, ask: TurnRequest, history: Sequence[tuple[TurnRequest, Reply]], thinking: bool | None
    ) -> list[int]:
        """If the messages go on from an earlier turn, so do the ids: nothing sampled is tokenized again."""
        for earlier, answer in reversed(history):
            if _continues(ask, earlier, answer) and (rest := self._after_reply(ask, earlier, answer, thinking)):
                return answer.prompt_ids + answer.sampled_ids + rest
        ends_with_own_turn = bool(history) and _same(history[-1][1].message, ask.messages[-1])
        return self._encode(json.dumps([ask.messages, ask.tools, thinking, not ends_with_own_turn]))

    def written_turn(
        self, before: list[Json], reply: Json, tools: list[Json], thinking: bool | None, may_continue: bool = False
    ) -> tuple[list[int], list[int]]:
        """The prompt's ids, and those that the model would have to sample to give this reply and end its turn."""
        if not self._tokenizer.chat_template or _is_text(before):
            prompt, text = ("".join(_as_text(each["content"]) for each in part) for part in (before, [reply]))
            return self.text_ids(prompt), [*self._tokenizer.encode(text, add_special_tokens=False), *self._eos]
        if may_continue and _is_begun(before):
            prompt = self._render_begun(before, tools, thinking)
            text = self._turn_tokens.escape(_as_text(reply["content"])) + self._closing(before[:-1], tools, thinking)
        else:
            prompt = self._render(before, tools, thinking)
            text = self._written_reply(prompt, before, reply, tools, thinking)
        prompt_ids, ids = map(self._turn_tokens.encode, (prompt, text))
        ends = [at for at, token in enumerate(ids) if token in self.stop_ids]
        return prompt_ids, ids[: ends[0] + 1] if ends else ids + self._eos

    def _written_reply(
        self, prompt: str, before: list[Json], reply: Json, tools: list[Json], thinking: bool | None
    ) -> str:
        whole, shown = (
            self._render([*before, reply], tools, thinking, False),
            self._turn_tokens.escape(_for_template(reply)),
        )
        content, reasoning = shown["content"], shown.get("reasoning_content", "")
        text, parts = whole.removeprefix(prompt), [reasoning, *re.split("</?think>", content)]
        if whole.startswith(prompt) and all(part.strip() in text for part in parts):
            return text
        # The template writes a past reply otherwise than it was sampled, as by dropping its reasoning.
        if reply.get("tool_calls"):
            raise InputError("the template rewrites past replies, so the text of a tool call is unknown")
        text = f"<think>\n{reasoning}\n</think>\n\n{content}" if reasoning else content
        if prompt.rstrip().endswith("<think>"):
            text = text.lstrip().removeprefix("<think>").lstrip() if "</think>" in text else f"</think>\n\n{text}"
        return text + self._closing(before, tools, thinking)

    def _closing(self, before: list[Json], tools: list[Json], thinking: bool | None) -> str:
        """What the template writes after a reply."""
        marked = self._render([*before, {"role": "assistant", "content": REPLY}], tools, thinking, False)
        return marked.partition(REPLY)[2]

    def text_ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)

    def message(self, ask: TurnRequest, prompt_ids: list[int], sampled_ids: list[int]) -> Json:
        """What the environment sees: the answer, with any stop string, apart from reasoning and tool calls."""
        text = self._text(sampled_ids[:-1] if sampled_ids[-1] in self.stop_ids else sampled_ids)
        message: Json = {"role": "assistant"}
        block, opening = "", self._opened_thinking(ask, prompt_ids) if self.thinks else ""
        if opening or (self.thinks and text.lstrip().startswith("<think>")):
            reasoning, closed, rest = text.partition("</think>")
            message["reasoning_content"], text = reasoning.lstrip().removeprefix("<think>").strip(), rest.lstrip()
            if closed and ask.keeps_thinking:  # reasoning that was cut off must never pass for an answer
                block = (opening + reasoning).lstrip() + closed + rest.removesuffix(text)
        text, calls = tool_text.parse_calls(text, ask.tools) if ask.tools else (text, [])
        message["content"] = block + text
        if calls:
            message["tool_calls"] = [
                {"id": f"call_{len(ask.messages)}_{number}", "type": "function"}
                | {"function": call | {"arguments": json.dumps(call["arguments"], ensure_ascii=False)}}
                for number, call in enumerate(calls)
            ]
        return message

    def _opened_thinking(self, ask: TurnRequest, prompt_ids: list[int]) -> str:
        """Returns the part of the thinking block that the prompt holds, if it ends within one."""
        if _is_begun(ask.messages) and _is_within_thinking(begun := _as_text(ask.messages[-1]["content"])):
            return begun
        opened = re.search(r"<think>\s*$", self._text(prompt_ids[-12:]))
        return opened[0] if opened else ""

    def _text(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def _after_reply(self, ask: TurnRequest, earlier: TurnRequest, answer: Reply, thinking: bool | None) -> list[int]:
        """The ids that the template puts between a reply and the next. Empty if that cannot be told."""
        later = ask.messages[len(earlier.messages) + 1 :]
        before = earlier.messages[:-1] if _is_begun(earlier.messages) else earlier.messages
        text = self._render([*before, {"role": "assistant", "content": REPLY}, *later], ask.tools, thinking)
        ids = self._turn_tokens.encode(text.partition(REPLY)[2])
        if answer.sampled_ids[-1] in self.stop_ids:  # the model closed its turn itself
            end = next((at for at, token in enumerate(ids) if token in self.stop_ids), None)
            if end is not None and not self._text(ids[:end]).strip():
                return ids[end + 1 :]
        return ids

    def _encode_json(self, serialised: str) -> list[int]:
        messages, tools, thinking, may_continue = json.loads(serialised)
        if _is_text(messages):
            return self.text_ids(self._render(messages, tools, thinking))
        render = self._render_begun if may_continue and _is_begun(messages) else self._render
        return self._turn_tokens.encode(render(messages, tools, thinking))

    def _render_begun(self, messages: list[Json], tools: list[Json], thinking: bool | None) -> str:
        """Renders a chat whose last message the model is to continue."""
        *before, last = messages
        begun = _as_text(last["content"])
        if not (self.thinks and begun.lstrip().startswith("<think>")):
            whole = self._render([*before, last | {"content": begun + REPLY}], tools, thinking, to_answer=False)
            return whole.partition(REPLY)[0]
        prompt = self._render(before, tools, thinking)
        return re.sub(r"<think>\s*(</think>\s*)?$", "", prompt) + self._turn_tokens.escape(begun)

    def _render(self, messages: list[Json], tools: list[Json], thinking: bool | None, to_answer: bool = True) -> str:
        messages = [_for_template(message) for message in messages]
        if _is_text(messages):
            return "".join(message["content"] for message in messages)
        escape = self._turn_tokens.escape
        return self._apply_template(escape(messages), escape(tools), thinking, to_answer)

    def _apply_template(self, messages: list[Json], tools: list[Json], thinking: bool | None, to_answer: bool) -> str:
        if not self._tokenizer.chat_template:
            raise InputError("the model has no chat template, and the prompts are chats. Use an instruct model.")
        if not self._has_tools:
            messages, tools = tool_text.as_plain_chat(messages, tools), []
        switches = {} if thinking is None else {"enable_thinking": thinking}
        render = partial(
            self._tokenizer.apply_chat_template,
            tools=tools or None,
            add_generation_prompt=to_answer,
            tokenize=False,
            **switches,
        )
        try:
            return render(messages)
        except TemplateError:
            if [message["role"] for message in messages[:2]] != ["system", "user"]:
                raise
        system, user, *rest = messages  # some templates, such as Gemma 2's, have no system role
        return render([user | {"content": f"{system['content']}\n\n{user['content']}"}, *rest])


def _is_text(messages: list[Json]) -> bool:
    """Whether the prompt is a plain string, for a base model."""
    return bool(messages) and messages[0]["role"] == "text"


def _is_begun(messages: list[Json]) -> bool:
    """Whether the prompt ends with the start of the assistant's reply."""
    return len(messages) > 1 and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")


def _is_within_thinking(text: str) -> bool:
    return text.lstrip().startswith("<think>") and "</think>" not in text


def _continues(ask: TurnRequest, earlier: TurnRequest, answer: Reply) -> bool:
    before, now = [*earlier.messages, answer.message], ask.messages
    return ask.tools == earlier.tools and len(now) > len(before) and all(map(_same, before, now))


def _same(one: Json, other: Json) -> bool:
    """Reasoning is not compared, since many clients do not send it back."""

    def gist(message: Json) -> Any:
        calls = [call["function"] for call in message.get("tool_calls") or []]
        return message["role"], _as_text(message.get("content")), calls

    return one == other or gist(one) == gist(other)


def _for_template(message: Json) -> Json:
    """Templates want text as a string, arguments as a table, and no key that is not in use."""
    found: Json = {key: value for key, value in message.items() if value} | {
        "content": _as_text(message.get("content"))
    }
    if "</think>" in found["content"]:  # the content has kept its thinking block
        found.pop("reasoning_content", None)
    if calls := found.get("tool_calls"):
        found["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": tool_text.value_of(call["function"]["arguments"])}}
            for call in calls
        ]
    return found


def _as_text(content: Any) -> str:
    if not isinstance(content, list):
        return content or ""
    if other := next((part.get("type") for part in content if part.get("type") != "text"), None):
        raise InputError(f'a prompt holds content of type "{other}". Only text is supported.')
    return "".join(part["text"] for part in content)


def _generation_stop_ids(model_dir: Path) -> list[Any]:
    """A chat model often ends its turn with another token than the tokenizer's end of text."""
    path = model_dir / "generation_config.json"
    ids = json.loads(path.read_text()).get("eos_token_id") if path.exists() else None
    return ids if isinstance(ids, list) else [ids]
