"""Tool calls as text: reading them from what a model wrote, and teaching them to a template that has none."""

import json
import re
from typing import Any

from orchestrator.worker.protocol import Json

TAGGED = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
INSTRUCTIONS = """\
You can call these tools:
{tools}
To call one, write:
<tool_call>{{"name": "the tool's name", "arguments": {{"an argument": "its value"}}}}</tool_call>
Its result will come back in <tool_response> tags."""


def parse_calls(text: str, tools: list[Json]) -> tuple[str, list[Json]]:
    """The text without its calls, and each call's name and arguments. A malformed call stays text."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
    if (bare := _from_json(text)) and bare["name"] in schemas:  # Llama's whole reply is the call
        return "", [bare]
    calls = []

    def take(match: re.Match[str]) -> str:
        if call := _from_json(match[1]) or _from_xml(match[1], schemas):
            calls.append(call)
        return "" if call else match[0]

    rest = TAGGED.sub(take, text)
    return rest.strip() if calls else text, calls


def _from_json(text: str) -> Json | None:
    """Qwen2.5, Qwen3 and Llama."""
    call = value_of(text)
    if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
        return None
    arguments = call.get("arguments", call.get("parameters", {}))
    arguments = value_of(arguments) if isinstance(arguments, str) else arguments
    return {"name": call["name"], "arguments": arguments} if isinstance(arguments, dict) else None


def _from_xml(text: str, schemas: dict[str, Json]) -> Json | None:
    """Qwen3.5 and Qwen3-Coder. Only the schema tells the text 3 from the number."""
    if not (function := FUNCTION.fullmatch(text)):
        return None
    properties = schemas.get(function[1], {}).get("properties", {})

    def is_text(name: str) -> bool:
        schema = properties.get(name, {"type": "string"})
        return any("string" in option.get("type", "") for option in schema.get("anyOf", [schema]))

    arguments = {name: text if is_text(name) else value_of(text) for name, text in PARAMETER.findall(function[2])}
    return {"name": function[1], "arguments": arguments}


def value_of(text: str) -> Any:
    """The JSON value that `text` spells, or else the text."""
    try:
        value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        json.dumps(value, ensure_ascii=False).encode()  # JSON can spell half a character, which is not text
    except (ValueError, RecursionError):
        return text
    return value


def as_plain_chat(messages: list[Json], tools: list[Json]) -> list[Json]:
    """The same conversation with no tool in it but as text."""
    plain: list[Json] = []
    for at, message in enumerate(messages):
        if message["role"] == "tool":
            text = f"<tool_response>\n{message['content']}\n</tool_response>"
            if at and messages[at - 1]["role"] == "tool":  # some templates insist that roles alternate
                text = f"{plain.pop()['content']}\n{text}"
            plain.append({"role": "user", "content": text})
        else:
            calls = [f"<tool_call>{json.dumps(call['function'])}</tool_call>" for call in message.get("tool_calls", [])]
            content = "\n".join(filter(None, [message["content"], *calls]))
            plain.append({key: value for key, value in message.items() if key != "tool_calls"} | {"content": content})
    if tools:
        text = INSTRUCTIONS.format(tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
        own = [plain.pop(0)["content"]] if plain and plain[0]["role"] == "system" else []
        plain.insert(0, {"role": "system", "content": "\n\n".join([*own, text])})
    return plain
