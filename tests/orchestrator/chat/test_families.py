"""Each family's episodes, with its real chat template as TRL ships it. The tokenizer is of bytes, with its tags."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from orchestrator.chat.environment_spans import environment_spans
from orchestrator.chat.template import ChatTemplate
from orchestrator.worker.protocol import Reply, TurnRequest
from rl_checks import models

TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
TAG = re.compile(r"<\|[\w\"]*\|?>|<\w+\|>|<｜[\w▁]+｜>|\[/?[A-Z_]{4,}\]|</?(?:s|think|tool_call)>")
PROPERTIES = {"a": {"type": "integer", "description": "A."}, "s": {"type": "string", "description": "S."}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": SCHEMA}}]
ARGUMENTS = {"a": 1, "s": "2"}
USER = {"role": "user", "content": "Question"}

GLM_CALL = "<tool_call>add{0}<arg_key>a</arg_key>{0}<arg_value>1</arg_value>{0}<arg_key>s</arg_key>{0}<arg_value>2</arg_value>{0}</tool_call>"
DEEPSEEK_END = "<｜end▁of▁sentence｜>"
DEEPSEEK_CALL = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>" + DEEPSEEK_END
DSML_CALL = (
    '\n\n<｜DSML｜ calls>\n<｜DSML｜ invoke name="add">\n<｜DSML｜ parameter name="a" string="false">1</｜DSML｜ parameter>\n'
    '<｜DSML｜ parameter name="s" string="true">2</｜DSML｜ parameter>\n</｜DSML｜ invoke>\n</｜DSML｜ calls>'
)
GEMMA_CALL = '<|tool_call>call:add{a:1,s:<|"|>2<|"|>}<tool_call|><|tool_response>'
HARMONY = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"
AS_JSON = json.dumps(ARGUMENTS)
# For each template: the end of text, what the model samples to call the tool, and then to answer.
FAMILIES = {
    "glm4moe": ("<|endoftext|>", "\n<think>Hm</think>\n" + GLM_CALL.format("\n") + "<|observation|>", "\n<think>So</think>\nThree<|user|>"),
    "glm4_7": ("<|endoftext|>", "Hm</think>" + GLM_CALL.format("") + "<|observation|>", "So</think>Three<|user|>"),
    "glm5_3": ("<|endoftext|>", "Hm</think>" + GLM_CALL.format("") + "<|observation|>", "So</think>Three<|user|>"),
    "deepseekv3_v3": (DEEPSEEK_END, DEEPSEEK_CALL.format(f"function<｜tool▁sep｜>add\n```json\n{AS_JSON}\n```"), "Three" + DEEPSEEK_END),
    "deepseekv3_v5": (DEEPSEEK_END, DEEPSEEK_CALL.format(f"add<｜tool▁sep｜>{AS_JSON}"), "Three" + DEEPSEEK_END),
    "deepseekv4_1_flash": (DEEPSEEK_END, "Hm</think>" + DSML_CALL + DEEPSEEK_END, "So</think>Three" + DEEPSEEK_END),
    "gemma4": ("<eos>", "<|channel>thought\nHm\n<channel|>" + GEMMA_CALL, "Three<turn|>"),
    "mistral_medium_3_5": ("</s>", f"[THINK]Hm[/THINK][TOOL_CALLS]add[ARGS]{AS_JSON}</s>", "[THINK]So[/THINK]Three</s>"),
    "mistral_large_4": ("</s>", f"[THINK]Hm[/THINK][TOOL_CALLS]add[ARGS]{AS_JSON}</s>", "[THINK]So[/THINK]Three</s>"),
    "gptoss": (
        "<|return|>",
        HARMONY.format("Hm") + f" to=functions.add<|channel|>commentary json<|message|>{AS_JSON}<|call|>",
        HARMONY.format("So") + "<|channel|>final<|message|>Three<|return|>",
    ),
    "qwen3": ("<|im_end|>", f'<think>\nHm\n</think>\n\n<tool_call>\n{{"name": "add", "arguments": {AS_JSON}}}\n</tool_call><|im_end|>', "Three<|im_end|>"),
    "llama3_2": ("<|eot_id|>", f'{{"name": "add", "parameters": {AS_JSON}}}<|eot_id|>', "Three<|eot_id|>"),
}  # fmt: skip


def family(name, folder, end_of_text=None, **options):
    template = (TEMPLATES / f"{name}.jinja").read_text()
    tokenizer = models.tokenizer(template)
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": end_of_text or FAMILIES[name][0]})
    tokenizer.add_tokens(sorted(set(TAG.findall(template))))
    for key, value in options.items():
        setattr(tokenizer, key, value)
    tokenizer.save_pretrained(folder)
    return tokenizer, ChatTemplate(str(folder))


def play(chat, tokenizer, history, messages, text, tools=TOOLS, cut_off=False):
    request = TurnRequest(len(history), 0, 0, messages, tools)
    prompt, sampled = chat.prompt_ids(request, history, None), tokenizer.encode(text)
    reply = Reply(request.call, chat.parse_reply(request, prompt, sampled, cut_off), "stop", prompt, sampled)
    history.append((request, reply))
    return reply


@pytest.mark.parametrize("name", FAMILIES)
def test_an_episode_with_a_tool_call_has_the_ids_that_the_familys_template_gives(name, tmp_path):
    (tokenizer, chat), (_, calling, answering), history = family(name, tmp_path), FAMILIES[name], []
    first = play(chat, tokenizer, history, [USER], calling)
    (call,) = first.message["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("add", ARGUMENTS)
    assert (first.message["content"], first.message.get("reasoning_content")) == ("", "Hm" if "Hm" in calling else None)
    assert [token in chat.stop_ids for token in first.sampled_ids].index(True) == len(first.sampled_ids) - 1

    result = {"role": "tool", "content": "Result", "tool_call_id": call["id"]}
    second = play(chat, tokenizer, history, [USER, first.message, result], answering)
    assert (second.message["content"], second.message.get("reasoning_content")) == (
        "Three",
        "So" if "So" in answering else None,
    )
    assert second.sampled_ids[-1] in chat.stop_ids

    # This is the episode as the template's own documentation would have it written.
    is_old_deepseek = name.startswith("deepseekv3")
    reply = {"role": "assistant", "content": None if name == "deepseekv3_v3" else ""}
    reply["tool_calls"] = [call | {"function": {"name": "add", "arguments": AS_JSON if is_old_deepseek else ARGUMENTS}}]
    reply |= {"thinking" if name == "gptoss" else "reasoning_content": "Hm"} if "Hm" in calling else {}
    messages = [USER, reply, result]
    if is_old_deepseek:  # these leave it to the system prompt to describe the tools
        listing = tokenizer.decode(first.prompt_ids).removeprefix("<s>").partition("<｜User｜>")[0]
        assert '"description": "Adds."' in listing
        messages.insert(0, {"role": "system", "content": listing})
    expected = tokenizer.apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True, tokenize=False)
    request, _ = history[1]
    assert chat.prompt_ids(request, [], None) == tokenizer.encode(expected)  # as after a rewritten history
    if name == "deepseekv3_v3":  # it ends a turn only after a second call, unlike its model
        expected = expected.replace(
            "<｜tool▁call▁end｜><｜tool▁outputs",
            f"<｜tool▁call▁end｜><｜tool▁calls▁end｜>{DEEPSEEK_END}<｜tool▁outputs",
        )
    else:
        assert chat.tokenize_reply([USER], first.message, TOOLS, None) == (first.prompt_ids, first.sampled_ids)  # SFT
    assert tokenizer.decode(second.prompt_ids) == expected
    assert second.prompt_ids == tokenizer.encode(expected)
    assert second.prompt_ids[: len(first.prompt_ids + first.sampled_ids)] == first.prompt_ids + first.sampled_ids
    ((start, end, from_tool),) = environment_spans(chat, request, second.prompt_ids, first, None)
    assert (tokenizer.decode(second.prompt_ids[start:end]), from_tool) == ("Result", True)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gptoss", "<|start|>user<|message|>Question<|end|><|start|>assistant"),
        ("glm4moe", "\nQuestion<|assistant|>"),
        ("gemma4", "\n<|turn>user\nQuestion<turn|>\n<|turn>model\n"),
        ("mistral_large_4", "[INST]Question[/INST]"),
    ],
)
def test_the_user_follows_a_plain_reply_with_no_second_end_of_turn(name, expected, tmp_path):
    (tokenizer, chat), history = family(name, tmp_path), []
    first = play(chat, tokenizer, history, [USER], FAMILIES[name][2], tools=[])
    second = play(chat, tokenizer, history, [USER, first.message, USER], "x", tools=[])
    assert first.message["content"] == "Three"
    assert tokenizer.decode(second.prompt_ids[len(first.prompt_ids + first.sampled_ids) :]) == expected


@pytest.mark.parametrize("name", FAMILIES)
def test_a_reply_that_is_cut_anywhere_or_broken_gives_no_wrong_call_and_no_reasoning_as_content(name, tmp_path):
    (tokenizer, chat), (_, calling, _) = family(name, tmp_path), FAMILIES[name]
    ids = tokenizer.encode(calling)
    for length in range(1, len(ids)):
        message = play(chat, tokenizer, [], [USER], tokenizer.decode(ids[:length]), cut_off=True).message
        assert "Hm" not in message["content"]
        assert all(json.loads(call["function"]["arguments"]) == ARGUMENTS for call in message.get("tool_calls", []))
    if "{" in calling:
        assert "tool_calls" not in play(chat, tokenizer, [], [USER], calling.replace("1", "[" * 10**4)).message


def test_gpt_oss_may_name_its_tool_after_the_channel_and_say_something_first(tmp_path):
    tokenizer, chat = family("gptoss", tmp_path)
    text = "<|channel|>commentary<|message|>I add.<|end|><|start|>assistant<|channel|>commentary to=functions.add "
    message = play(chat, tokenizer, [], [USER], f"{text}<|constrain|>json<|message|>{AS_JSON}<|call|>").message
    assert (message["content"], message["tool_calls"][0]["function"]["arguments"]) == ("I add.", AS_JSON)


@pytest.mark.parametrize("name", ["gemma3", "mistral", "phi4"])
def test_only_a_template_without_tools_gets_our_prompt(name, tmp_path):
    tokenizer, chat = family(name, tmp_path, "</s>")
    assert "To call one, write:\n<tool_call>" in tokenizer.decode(play(chat, tokenizer, [], [USER], "x").prompt_ids)
    assert not chat.dialect.is_foreign


def test_an_unknown_format_is_read_by_the_tokenizers_own_response_template(tmp_path):
    template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for call in m.tool_calls or [] %}"
        "<do {{ call.function.name }}>{{ call.function.arguments | tojson }}</do>{% endfor %}</s>{% endfor %}"
    )
    assert family("gemma3", tmp_path / "without", "</s>", chat_template=template)[1].dialect.is_foreign

    transform = {"function": {"name": "{name}", "arguments": "{content}"}}
    calls = {"open_pattern": r"<do (?P<name>\w+)>", "close": "</do>", "content": "json", "transform": transform}
    own = {"start_anchor": "</s>", "fields": {"content": {}, "tool_calls": calls | {"repeats": True}}}
    tokenizer, chat = family("gemma3", tmp_path / "with", "</s>", chat_template=template, response_template=own)
    message = play(chat, tokenizer, [], [USER], f"Now.<do add>{AS_JSON}</do></s>").message
    assert (message["content"], message["tool_calls"][0]["function"]["arguments"]) == ("Now.", AS_JSON)


def test_mistrals_older_list_of_calls_is_read(tmp_path):
    template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% if m.tool_calls %}"
        "[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}{% endif %}</s>{% endfor %}"
    )
    tokenizer, chat = family("gemma3", tmp_path, "</s>", chat_template=template)
    calls = json.dumps([{"name": "add", "arguments": ARGUMENTS}] * 2)
    message = play(chat, tokenizer, [], [USER], f"[TOOL_CALLS] {calls}</s>").message
    assert [call["id"] for call in message["tool_calls"]] == ["c00001000", "c00001001"]


def test_a_call_of_glms_with_half_an_argument_stays_text(tmp_path):
    tokenizer, chat = family(next(name for name in FAMILIES if "glm" in name), tmp_path)
    text = "<think></think><tool_call>add<arg_key>a</arg_key><arg_value>3</tool_call>"
    assert "tool_calls" not in play(chat, tokenizer, [], [USER], text).message
