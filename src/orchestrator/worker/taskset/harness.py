"""Our v1 harness chats and calls tools within this process. Those of verifiers start a program for each rollout."""

import json
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import aiohttp
from mcp import ClientSession
from mcp.client.streamable_http import streamable_http_client
from verifiers.v1.configs.harness import HarnessConfig
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harness import Harness
from verifiers.v1.runtimes import ProgramResult

from orchestrator.worker.protocol import Json

__all__ = ["ChatHarness"]  # verifiers looks for the harness here

# verifiers constructs the harness, so we cannot hand it the session.
_http_session: ContextVar[aiohttp.ClientSession] = ContextVar("http_session")


@asynccontextmanager
async def shared_connections() -> AsyncIterator[None]:
    """Lets the rollouts that start within this block share a pool of connections, with no limit of size or time."""
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        _http_session.set(session)
        yield


@dataclass
class _McpTool:
    """Holds a tool of the taskset, and the connection to the MCP server that runs it."""

    session: Any
    definition: Any


class ChatHarness(Harness[HarnessConfig]):
    """Calls the model, and then the tools that the model asks for, until a reply asks for none."""

    APPENDS_SYSTEM_PROMPT = True
    SUPPORTS_MCP = True
    SUPPORTS_RESUME = True
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(
        self, ctx: Any, trace: Any, runtime: Any, endpoint: str, secret: str, mcp_urls: dict[str, str], data: Any
    ) -> Any:
        messages = self._opening_messages(data)
        url = f"{endpoint}/chat/completions"
        headers = {"Authorization": f"Bearer {secret}"}
        async with AsyncExitStack() as stack:
            tools = await _connect_tools(mcp_urls, stack)
            body: Json = {"model": ctx.model, "messages": messages}
            if tools:
                body["tools"] = [_to_openai_tool(name, tool) for name, tool in tools.items()]
            while True:
                async with _http_session.get().post(url, json=body, headers=headers) as response:
                    if response.status != 200:  # this is also how verifiers ends a rollout at one of its limits
                        return ProgramResult(exit_code=1, stdout="", stderr=await response.text())
                    completion = await response.json()
                message = completion["choices"][0]["message"]
                messages.append(message)
                if not message.get("tool_calls"):
                    return ProgramResult(exit_code=0, stdout="", stderr="")
                for call in message["tool_calls"]:
                    result = await _call_tool(tools, call["function"])
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})

    def _opening_messages(self, data: Any) -> list[Json]:
        system_prompt, prompt = self.resolve_prompt(data)
        messages = []
        if system_prompt:
            messages.append({"role": "system", "content": system_prompt})
        if isinstance(prompt, str):
            messages.append({"role": "user", "content": prompt})
        elif prompt:
            messages.extend(message_to_wire(message) for message in prompt)
        return messages


async def _connect_tools(urls: dict[str, str], stack: AsyncExitStack) -> dict[str, _McpTool]:
    """Connects to each MCP server, and returns all their tools by the names that the model sees."""
    tools = {}
    for server, url in urls.items():
        read_stream, write_stream, *_ = await stack.enter_async_context(streamable_http_client(url))
        session = await stack.enter_async_context(ClientSession(read_stream, write_stream))
        await session.initialize()
        listing = await session.list_tools()
        for definition in listing.tools:
            name = f"{server}_{definition.name}" if server else definition.name
            tools[name] = _McpTool(session, definition)
    return tools


def _to_openai_tool(name: str, tool: _McpTool) -> Json:
    # The name of the schema's attribute depends on the version of mcp, but its alias does not.
    schema = tool.definition.model_dump(by_alias=True)["inputSchema"]
    function = {"name": name, "description": tool.definition.description or "", "parameters": schema}
    return {"type": "function", "function": function}


async def _call_tool(tools: dict[str, _McpTool], function: dict[str, str]) -> str:
    tool = tools.get(function["name"])
    if tool is None:
        return f"There is no tool named {function['name']}."
    result = await tool.session.call_tool(tool.definition.name, json.loads(function["arguments"]))
    return "\n".join(part.text if part.type == "text" else f"[{part.type}]" for part in result.content)
