"""This module reads tool calls in the formats of Qwen and Llama, and teaches them to a template that has none."""

import json
import re
from typing import Any

from orchestrator.worker.protocol import Json

TAGGED_CALL = re.compile(r"<tool_call>(?P<body>.*?)</tool_call>", re.DOTALL)
XML_FUNCTION = re.compile(r"\s*<function=(?P<name>[^>\n]+)>(?P<body>.*)</function>\s*", re.DOTALL)
XML_PARAMETER = re.compile(r"<parameter=(?P<name>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>", re.DOTALL)
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
INSTRUCTIONS = "You can call these tools:\n{tools}\nTo call one, write:\n{example}"
TAGGED_EXAMPLE = """\
<tool_call>{"name": "the tool's name", "arguments": {"an argument": "its value"}}</tool_call>
Its result will come back in <tool_response> tags."""


def parse_calls(text: str, tools: list[Json]) -> tuple[str, list[Json]]:
    """Returns the text without its calls, and each call's name and arguments. A malformed call stays text."""
    functions = [tool["function"] for tool in tools]
    schemas = {function["name"]: function.get("parameters") or {} for function in functions}

    bare_call = _from_json(text)  # Llama's reply is the call, with no tags
    if bare_call and bare_call["name"] in schemas:
        return "", [bare_call]

    calls = []

    def extract(match: re.Match[str]) -> str:
        call = _from_json(match["body"]) or _from_xml(match["body"], schemas)
        if not call:
            return match.group()
        calls.append(call)
        return ""

    rest = TAGGED_CALL.sub(extract, text)
    if not calls:
        return text, []
    return rest.strip(), calls


def _from_json(text: str) -> Json | None:
    """Reads a call in the format of Qwen2.5, Qwen3 and Llama."""
    call = json_or_text(text)
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return None
    arguments = call.get("arguments", call.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = json_or_text(arguments)
    if not isinstance(arguments, dict):
        return None
    return {"name": call["name"], "arguments": arguments}


def _from_xml(text: str, schemas: dict[str, Json]) -> Json | None:
    """Reads a call in the format of Qwen3.5 and Qwen3-Coder. Only the schema tells the text 3 from the number."""
    function = XML_FUNCTION.fullmatch(text)
    if not function:
        return None
    properties = schemas.get(function["name"], {}).get("properties", {})
    arguments = {}
    for name, value in XML_PARAMETER.findall(function["body"]):
        schema = properties.get(name, {"type": "string"})
        arguments[name] = value if _accepts_string(schema) else json_or_text(value)
    return {"name": function["name"], "arguments": arguments}


def _accepts_string(schema: Json) -> bool:
    options = schema.get("anyOf", [schema])
    return any("string" in option.get("type", "") for option in options)


def json_or_text(text: str) -> Any:
    """Returns the JSON value that `text` spells, or else the text."""
    try:
        value = json.loads(PYTHON_CONSTANTS.get(text, text))
        json.dumps(value, ensure_ascii=False).encode()  # JSON can spell half a character, which is not text
    except (ValueError, RecursionError):
        return text
    return value


def as_plain_chat(messages: list[Json], tools: list[Json]) -> list[Json]:
    """Returns the same conversation with its tools, calls and results written as ordinary text."""
    plain: list[Json] = []
    previous_role = ""
    for message in messages:
        if message["role"] == "tool":
            text = f"<tool_response>\n{message['content']}\n</tool_response>"
            if previous_role == "tool":  # some templates insist that roles alternate
                plain[-1]["content"] += f"\n{text}"
            else:
                plain.append({"role": "user", "content": text})
        else:
            plain.append(_with_calls_as_text(message))
        previous_role = message["role"]
    return with_instructions(plain, tools, TAGGED_EXAMPLE) if tools else plain


def _with_calls_as_text(message: Json) -> Json:
    plain = dict(message)
    lines = [message["content"]] if message["content"] else []
    for call in plain.pop("tool_calls", []):
        lines.append(f"<tool_call>{json.dumps(call['function'])}</tool_call>")
    plain["content"] = "\n".join(lines)
    return plain


def with_instructions(messages: list[Json], tools: list[Json], example: str) -> list[Json]:
    """Describes the tools at the end of the system message, and adds such a message if there is none."""
    definitions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    text = INSTRUCTIONS.format(tools=definitions, example=example)
    if messages and messages[0]["role"] == "system":
        system, *messages = messages
        text = f"{system['content']}\n\n{text}"
    return [{"role": "system", "content": text}, *messages]
