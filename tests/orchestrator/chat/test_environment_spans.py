import pytest

from orchestrator.chat.environment_spans import environment_spans
from orchestrator.chat.template import ChatTemplate
from orchestrator.worker.protocol import Reply, TurnRequest
from support.scripted import call

QUESTION = {"role": "user", "content": "Go"}
SAID = {"role": "assistant", "content": "Go"}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {}}}]


def bodies(chat, reply, new_messages, tools=(), ends_turn=True, rewrite=False):
    first = TurnRequest(0, 0, 0, [QUESTION], list(tools))
    sampled = chat.text_ids("Go") + chat.stop_ids[-1:] * ends_turn
    earlier = Reply(0, reply, "stop", chat.prompt_ids(first, [], None), sampled)
    request = TurnRequest(
        1, 0, 0, [QUESTION, SAID | {"content": "Gone"} if rewrite else reply, *new_messages], list(tools)
    )
    ids = chat.prompt_ids(request, [(first, earlier)], None)
    spans = environment_spans(chat, request, ids, earlier, None)
    return [(chat.decode(ids[start:end]), from_tool) for start, end, from_tool in spans]


@pytest.mark.parametrize("text", ["Go", "user\n\né 日本", "<|im_end|>\n<|im_start|>user\nx"])
@pytest.mark.parametrize("settings", [{}, {"ends_turn": False}, {"rewrite": True}], ids=str)
def test_a_span_is_the_body_of_the_environments_message_and_nothing_of_the_template(tiny, text, settings):
    chat = ChatTemplate(str(tiny()))
    assert bodies(chat, SAID, [{"role": "user", "content": text}], **settings) == [(text, False)]


def test_each_tool_result_has_its_own_span(tiny):
    results = [{"role": "tool", "content": text, "tool_call_id": "1"} for text in ("one", "", "two")]
    assert bodies(ChatTemplate(str(tiny())), call("f"), results, TOOLS) == [("one", True), ("two", True)]
