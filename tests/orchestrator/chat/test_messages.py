import pytest

from orchestrator.chat.messages import for_template


@pytest.mark.parametrize("arguments", ['{"a": 2}', {"a": 2}])
def test_a_calls_arguments_reach_the_template_as_an_object_however_the_data_has_them(arguments):
    call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
    (normalised,) = for_template({"role": "assistant", "content": None, "tool_calls": [call]})["tool_calls"]
    assert normalised["function"] == {"name": "add", "arguments": {"a": 2}}
