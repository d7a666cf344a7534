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

from orchestrator.chat.dialects import choose_dialect
from orchestrator.chat.images import NO_VISION, PromptImages
from orchestrator.chat.messages import content_text, ends_with_prefill, for_template, is_plain_text, same_message
from orchestrator.chat.replies import ReplyReader, thinking_tags_of
from orchestrator.chat.turn_tokens import PLACEHOLDER_REPLY, REPLY_MARKER, TurnTokens, end_of_turn_ids
from orchestrator.worker.protocol import Json, Reply, TurnRequest
from rl_core.errors import InputError
from rl_core.images.store import ImageStore, image_urls
from rl_core.images.tokens import ServerPrompt, has_images, with_placeholders
from rl_core.model.preprocessing import check_template, end_of_turn, load_processor, load_tokenizer, stop_string
from rl_core.model.setup import ModelSetup

PROMPT_TAIL_TOKENS = 12  # in which to look for a thinking block that the template has opened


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

    def __init__(
        self,
        model_dir: str,
        trust_remote_code: bool = False,
        setup: ModelSetup | None = None,
        store: ImageStore | None = None,
    ) -> None:
        """A model that sees images needs the `store` to which the messages refer."""
        setup = setup or ModelSetup()
        self._tokenizer = tokenizer = load_tokenizer(model_dir, setup, trust_remote_code)
        self.images = PromptImages(load_processor(model_dir, setup), store) if setup.sees_images and store else None
        # A group's rollouts all ask for one prompt.
        self._cached_prompt_ids = lru_cache(maxsize=256)(self._prompt_ids_from_json)

        template = str(tokenizer.chat_template)
        thinking_tags = thinking_tags_of(template)
        self.has_thinking_switch = "enable_thinking" in template
        self.has_reasoning = thinking_tags is not None
        self._wants_parts = False  # whether the template shows only content that is a list
        ending = end_of_turn(tokenizer)
        if self.images and not ending:
            self._wants_parts = True
            ending = self._render_unescaped([{"role": "user", "content": "a"}, PLACEHOLDER_REPLY], False)
            ending = ending.partition(REPLY_MARKER)[2].strip()

        self._eos_ids = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        ending_ids = end_of_turn_ids(tokenizer, ending)
        stop_ids = self._eos_ids + _generation_stop_ids(Path(model_dir)) + ending_ids
        self.dialect = choose_dialect(tokenizer, [self.decode([token]) for token in stop_ids])
        self.stop_ids = sorted({*stop_ids, *self._ids_of_tokens(self.dialect.stop_tokens)})
        self._stop_strings: list[str] = []
        if setup.chat_template and not self._wants_parts:  # it is not the model's own, which may have no token for it
            check_template(tokenizer)
            stop = stop_string(tokenizer)
            if stop and not any(self.decode([token]) in stop for token in self.stop_ids):
                self._stop_strings = [stop]

        reserved_ids = [self.images.placeholder_id] if self.images else []
        self._turn_tokens = TurnTokens(tokenizer, self._render_unescaped, self.stop_ids, reserved_ids)
        self._reader = ReplyReader(thinking_tags, self.dialect)

    def stop_strings(self, messages: list[Json]) -> list[str]:
        """Returns the texts that end a turn, where the template has no token for that."""
        return [] if is_plain_text(messages) else self._stop_strings

    def for_server(self, ids: list[int]) -> ServerPrompt | None:
        """Returns None for a prompt without images."""
        if not has_images(ids):
            return None
        if not self.images:
            raise InputError(NO_VISION)
        return self.images.for_server(ids)

    def text_ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)

    @property
    def vocabulary_size(self) -> int:
        return len(self._tokenizer)

    def text_after_reply(
        self, before: list[Json], reply: Json, after: list[Json], tools: list[Json], thinking: bool | None
    ) -> str:
        """Returns what the template writes after the reply, from the token that ends it on."""
        if reply.get("tool_calls") and self.dialect.shows_calls_in_results:
            arguments = {"arguments": {"a": REPLY_MARKER}}
            calls = [call | {"function": call["function"] | arguments} for call in reply["tool_calls"]]
            text = self._render([*before, {"role": "assistant", "tool_calls": calls}, *after], tools, thinking)
            _, _, suffix = text.partition(REPLY_MARKER)
            stops = [self.decode([token]) for token in self.stop_ids]
            ends = [suffix.index(stop) for stop in stops if stop in suffix]
            if ends:  # DeepSeek's older templates forget to end a turn that has one call
                return suffix[min(ends) :]
        _, _, suffix = self._render([*before, PLACEHOLDER_REPLY, *after], tools, thinking).partition(REPLY_MARKER)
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
            return self._encode(self._render_prefill(messages, tools, thinking), messages)
        return self._encode(self._render(messages, tools, thinking), messages)

    def _encode(self, text: str, messages: list[Json]) -> list[int]:
        """Tokenizes the text that the template has made of these messages, and puts their images in."""
        ids = self._turn_tokens.encode(text)
        return self.images.expand(ids, messages) if self.images and ids else ids

    def _ids_after_reply(
        self, request: TurnRequest, earlier: TurnRequest, reply: Reply, thinking: bool | None
    ) -> list[int]:
        """Returns the ids that the template puts between a reply and the next, or none if that cannot be told."""
        before = earlier.messages[:-1] if ends_with_prefill(earlier.messages) else earlier.messages
        after = request.messages[len(earlier.messages) + 1 :]
        text = self.text_after_reply(before, reply.message, after, request.tools, thinking)
        for stop in self._stop_strings:
            if stop in self.decode(reply.sampled_ids):  # the model has written the template's text up to there
                _, _, text = text.partition(stop)
                return self._encode(text, after)

        ids = self._encode(text, after)
        if reply.sampled_ids[-1] in self.stop_ids:  # the model closed its turn itself
            end = _first_of(ids, self.stop_ids + self._ids_of_tokens([self.dialect.past_turn_end]))
            if end is not None and not self.decode(ids[:end]).strip():
                return ids[end + 1 :]
        return ids

    # From sampled ids to a message

    def parse_reply(
        self, request: TurnRequest, prompt_ids: list[int], sampled_ids: list[int], is_cut_off: bool = False
    ) -> Json:
        """Returns the message that the environment sees, with reasoning and tool calls apart from the content.

        What ends a turn in the template is removed, but a stop string of the config stays.
        """
        if sampled_ids[-1] in self.stop_ids:
            sampled_ids = sampled_ids[:-1]
        text = self.decode(sampled_ids)
        for stop in self.stop_strings(request.messages):
            text, _, _ = text.partition(stop)
            text = text.strip()
        return self._reader.read(request, self.decode(prompt_ids[-PROMPT_TAIL_TOKENS:]), text, is_cut_off)

    # From a written reply to the ids that SFT trains on

    def tokenize_reply(
        self, before: list[Json], reply: Json, tools: list[Json], thinking: bool | None, allow_prefill: bool = False
    ) -> tuple[list[int], list[int]]:
        """Returns the prompt's ids, and those that the model would sample to give this reply and end its turn."""
        if not self._tokenizer.chat_template or is_plain_text(before):
            self._check_sees_images(before, has_template=False)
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

        if image_urls([reply]):
            raise InputError("a reply holds an image, which the model cannot write")
        prompt_ids = self._encode(prompt, before)
        reply_ids = self._turn_tokens.encode(text)
        stop = _first_of(reply_ids, self.stop_ids)
        if stop is not None:
            return prompt_ids, reply_ids[: stop + 1]
        call_stop_ids = self._ids_of_tokens([self.dialect.call_stop]) if reply.get("tool_calls") else []
        return prompt_ids, reply_ids + (call_stop_ids or self._eos_ids)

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
        if self.has_reasoning and prefill.lstrip().startswith("<think>"):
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
        self._check_sees_images(messages, has_template=not is_plain_text(messages))
        messages = [for_template(message) for message in messages]
        if is_plain_text(messages):
            return "".join(message["content"] for message in messages)
        escape = self._turn_tokens.escape
        return self._apply_template(escape(messages), escape(tools), thinking, add_generation_prompt)

    def _apply_template(
        self, messages: list[Json], tools: list[Json], thinking: bool | None, add_generation_prompt: bool
    ) -> str:
        if not self._tokenizer.chat_template:
            raise InputError('the prompts are chats, and there is no chat template. Set chat_template = "plain".')
        messages, tools = self.dialect.for_template(messages, tools)
        switches = {} if thinking is None else {"enable_thinking": thinking}
        render = partial(
            self._tokenizer.apply_chat_template,
            tools=tools or None,
            add_generation_prompt=add_generation_prompt,
            tokenize=False,
            **switches,
        )
        try:
            return render(self._with_parts(messages))
        except TemplateError:
            if [message["role"] for message in messages[:2]] != ["system", "user"]:
                raise
        # Some templates, such as Gemma 2's, have no system role.
        system, user, *rest = messages
        merged = user | {"content": f"{system['content']}\n\n{user['content']}"}
        return render(self._with_parts([merged, *rest]))

    def _with_parts(self, messages: list[Json]) -> list[Json]:
        if not self.images:
            return messages
        return [self.images.as_parts(message, self._wants_parts) for message in messages]

    def _check_sees_images(self, messages: list[Json], has_template: bool) -> None:
        if not (self.images and has_template) and image_urls(messages):
            raise InputError(NO_VISION if has_template else "a prompt with an image needs a chat template.")

    def _render_unescaped(self, messages: list[Json], add_generation_prompt: bool) -> str:
        """Applies the template as it is, so that `TurnTokens` can find out which tokens it uses."""
        messages = self._with_parts([for_template(message) for message in messages])
        return self._tokenizer.apply_chat_template(
            messages, add_generation_prompt=add_generation_prompt, tokenize=False
        )

    def decode(self, ids: Sequence[int]) -> str:
        if self.images:
            ids = with_placeholders(ids, self.images.placeholder_id)
        return self._tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def _ids_of_tokens(self, texts: Sequence[str]) -> list[int]:
        """Returns the id of each of the texts that is one token."""
        encoded = [self._tokenizer.encode(text, add_special_tokens=False) for text in texts if text]
        return [ids[0] for ids in encoded if len(ids) == 1]


def _first_of(ids: list[int], wanted: list[int]) -> int | None:
    """Returns the position of the first of the ids that is among the wanted ones."""
    return next((position for position, token in enumerate(ids) if token in wanted), None)


def _extends(request: TurnRequest, earlier: TurnRequest, reply: Reply) -> bool:
    """Tells whether a request is an earlier one, followed by its reply and by further messages."""
    prefix = [*earlier.messages, reply.message]
    if request.tools != earlier.tools or len(request.messages) <= len(prefix):
        return False
    return all(map(same_message, prefix, request.messages))


def _generation_stop_ids(model_dir: Path) -> list[int]:
    """A chat model often ends its turn with another token than the tokenizer's end of text."""
    path = model_dir / "generation_config.json"
    if not path.exists():
        return []
    stated = json.loads(path.read_text()).get("eos_token_id")
    ids = stated if isinstance(stated, list) else [stated]
    return [token for token in ids if token is not None]
