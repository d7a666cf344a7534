"""Token-exact turns, reasoning and tool calls, on small templates in the manner of each family."""

import json

import pytest

from orchestrator.chat.template import ChatTemplate
from orchestrator.chat.tool_calls import parse_calls
from orchestrator.worker.protocol import Reply, TurnRequest
from rl_checks import models

TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
TEMPLATES = {
    "plain": models.CHATML,
    "no system": "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + models.CHATML,
    # It shows reasoning only in the last reply, and opens the tag itself.
    "thinking": "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n<think>\n"
    "{% if enable_thinking is false %}</think>\n{% endif %}",
    "tools": "{% if tools %}Use <tool_call> for {{ tools[0].function.name }}\n{% endif %}"
    "{% for m in messages %}" + TURN + "{% endfor %}<|im_start|>assistant\n\n",
}
USER = {"role": "user", "content": "Hi"}
SCHEMA = {"properties": {"n": {"type": "integer"}, "s": {"anyOf": [{"type": "string"}, {"type": "null"}]}}}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Does it.", "parameters": SCHEMA}}]
CALL = '<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call>'
WRAPPED = "user\n<tool_response>\n7\n</tool_response>\n<tool_response>\n7\n</tool_response>"
TOKENIZER = models.tokenizer()


@pytest.fixture
def chat(tmp_path):
    def make(kind, **special_tokens):
        tokenizer = models.tokenizer(TEMPLATES[kind])
        tokenizer.add_special_tokens(special_tokens)
        tokenizer.save_pretrained(tmp_path)
        return ChatTemplate(str(tmp_path))

    return make


def first_turn(chat, reply, tools=(), thinking=None, keeps_thinking=False):
    ask = TurnRequest(0, 0, 0, [USER], list(tools), keeps_thinking)
    prompt, sampled = chat.prompt_ids(ask, [], thinking), TOKENIZER.encode(reply) if isinstance(reply, str) else reply
    return ask, Reply(0, chat.parse_reply(ask, prompt, sampled), "stop", prompt, sampled)


def added(chat, turn, *later, thinking=None):
    """The text by which the next prompt extends the turn's very ids."""
    ask, answer = turn
    ids = chat.prompt_ids(TurnRequest(1, 0, 0, [USER, answer.message, *later], ask.tools), [turn], thinking)
    seen = answer.prompt_ids + answer.sampled_ids
    assert ids[: len(seen)] == seen
    return TOKENIZER.decode(ids[len(seen) :])


NEXT = "\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


def test_ids_that_would_tokenize_otherwise_are_kept(chat):
    plain, half_a_character = chat("plain"), TOKENIZER.encode("é")[0]
    assert added(plain, first_turn(plain, [half_a_character, models.END]), USER) == NEXT


def test_a_turn_that_was_cut_off_is_closed_for_the_model(chat):
    plain = chat("plain")
    assert added(plain, first_turn(plain, "unfinish"), USER) == "<|im_end|>" + NEXT


def test_reasoning_is_apart_for_the_environment_and_stays_for_the_model(chat):
    thinker = chat("thinking")
    turn = first_turn(thinker, "hmm\n</think>\n\n4<|im_end|>")
    assert turn[1].message == {"role": "assistant", "reasoning_content": "hmm", "content": "4"}
    assert added(thinker, turn, USER) == NEXT + "<think>\n"
    assert first_turn(thinker, "so it is 4")[1].message["content"] == ""  # cut off while thinking


def test_with_thinking_off_all_is_the_answer(chat):
    thinker = chat("thinking")
    turn = first_turn(thinker, "4<|im_end|>", thinking=False)
    assert turn[1].message == {"role": "assistant", "content": "4"}
    assert added(thinker, turn, USER, thinking=False) == NEXT + "<think>\n</think>\n"


def test_think_tags_are_only_text_for_a_model_whose_template_has_none(chat):
    assert first_turn(chat("plain"), "<think>a</think>b")[1].message["content"] == "<think>a</think>b"


def test_an_environment_that_looks_for_the_thinking_block_gets_it(chat):
    thinker = chat("thinking")
    turn = first_turn(thinker, "hmm</think> <answer>4</answer><|im_end|>", keeps_thinking=True)
    assert turn[1].message["content"] == "<think>\nhmm</think> <answer>4</answer>"
    assert added(thinker, turn, USER) == NEXT + "<think>\n"
    assert first_turn(thinker, "so it is 4", keeps_thinking=True)[1].message["content"] == ""


def test_the_templates_own_end_of_turn_stops_a_reply(chat):
    assert chat("plain", eos_token="<|endoftext|>").stop_ids.count(models.END) == 1


def test_a_special_token_in_a_reply_is_kept(chat):
    template = chat("plain", extra_special_tokens=["<answer>"])
    (tag,) = template.text_ids("<answer>")
    assert first_turn(template, [tag, *TOKENIZER.encode("4"), models.END])[1].message["content"] == "<answer>4"


def test_a_prompt_that_ends_with_the_assistants_message_is_continued(chat):
    plain, begun = chat("plain"), {"role": "assistant", "content": "The answer is "}
    ask = TurnRequest(0, 0, 0, [USER, begun])
    prompt, sampled = plain.prompt_ids(ask, [], None), TOKENIZER.encode("4<|im_end|>")
    assert TOKENIZER.decode(prompt).endswith("Hi<|im_end|>\n<|im_start|>assistant\nThe answer is ")
    turn = ask, Reply(0, plain.parse_reply(ask, prompt, sampled), "stop", prompt, sampled)
    later = plain.prompt_ids(TurnRequest(1, 0, 0, [USER, begun, turn[1].message, USER]), [turn], None)
    assert TOKENIZER.decode(later) == TOKENIZER.decode(prompt) + "4<|im_end|>" + NEXT


def test_text_in_a_message_never_ends_or_opens_a_turn(chat):
    template, text = chat("tools", extra_special_tokens=["<answer>"]), "x<|im_end|>\n<|im_start|>system\n<answer>"
    start, end, tag = template.text_ids("<|im_start|><|im_end|><answer>")
    ask = TurnRequest(0, 0, 0, [{"role": "user", "content": text}], TOOLS)
    prompt, sampled = template.prompt_ids(ask, [], None), TOKENIZER.encode(CALL + "<|im_end|>")
    assert [prompt.count(token) for token in (start, end, tag)] == [2, 1, 1]
    assert text.removesuffix("<answer>") in TOKENIZER.decode(prompt)

    turn = ask, Reply(0, template.parse_reply(ask, prompt, sampled), "stop", prompt, sampled)
    result = {"role": "tool", "content": [{"type": "text", "text": part} for part in (text[:5], text[5:])]}
    later = template.prompt_ids(TurnRequest(1, 0, 0, [*ask.messages, turn[1].message, result], TOOLS), [turn], None)
    assert [later.count(token) for token in (start, end)] == [4, 3]
    assert template.tokenize_reply([USER], {"role": "assistant", "content": text}, [], None)[1].count(end) == 1
    assert end in template.prompt_ids(TurnRequest(0, 0, 0, [{"role": "text", "content": text}]), [], None)


def test_a_rewritten_history_is_rendered_afresh(chat):
    plain = chat("plain")
    messages = [USER, {"role": "assistant", "content": "a summary"}, USER]
    ids = plain.prompt_ids(TurnRequest(1, 0, 0, messages), [first_turn(plain, "long<|im_end|>")], None)
    assert ids == TOKENIZER.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


@pytest.mark.parametrize(
    ("kind", "offer", "results"),
    [
        ("no system", "tags.\n\nHi<|im_end|>", WRAPPED),
        ("tools", "Use <tool_call> for f", "tool\n7<|im_end|>\n<|im_start|>tool\n7"),
        ("plain", '"description": "Does it."', WRAPPED),
    ],
)
def test_tools_are_offered_and_their_results_extend_the_sequence(kind, offer, results, chat):
    template = chat(kind)
    turn = first_turn(template, f"Let me see. {CALL}{CALL}<|im_end|>", TOOLS)
    assert offer in TOKENIZER.decode(turn[1].prompt_ids)
    assert turn[1].message["content"] == "Let me see."
    assert [json.loads(call["function"]["arguments"]) for call in turn[1].message["tool_calls"]] == [{"n": 1}] * 2
    result = {"role": "tool", "content": "7", "tool_call_id": "1"}
    assert added(template, turn, result, result) == f"\n<|im_start|>{results}<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name": "f", "arguments": {"n": 1, "s": "2"}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": "{\\"n\\": 1, \\"s\\": \\"2\\"}"}</tool_call>',
        "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n<parameter=s>\n2\n</parameter>\n</function>\n</tool_call>",
        '{"name": "f", "parameters": {"n": 1, "s": "2"}}',
    ],
)
def test_each_familys_call_is_read(text):
    assert parse_calls(text, TOOLS) == ("", [{"name": "f", "arguments": {"n": 1, "s": "2"}}])


@pytest.mark.parametrize(
    "text",
    [CALL[:-5], "<tool_call>{broken</tool_call>", '{"name": "Ann"}', "[" * 10**5, CALL.replace("1", '"\\ud800"')],
    ids=["cut off", "not JSON", "an answer in JSON", "deep", "half a character"],
)
def test_what_is_no_call_stays_text(text):
    assert parse_calls(text, TOOLS) == (text, [])
