"""A v1 harness that chats and calls tools within this process. verifiers' own start a program for each rollout."""

import json
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from typing import Any

import aiohttp
from mcp import ClientSession
from mcp.client.streamable_http import streamable_http_client
from verifiers.v1.configs.harness import HarnessConfig
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harness import Harness
from verifiers.v1.runtimes import ProgramResult

__all__ = ["ChatHarness"]

_http: ContextVar[aiohttp.ClientSession] = ContextVar("http")


@asynccontextmanager
async def connections() -> AsyncIterator[None]:
    """Rollouts that start within this block share a pool of connections."""
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()) as http:
        _http.set(http)
        yield


class ChatHarness(Harness[HarnessConfig]):
    APPENDS_SYSTEM_PROMPT = SUPPORTS_MCP = SUPPORTS_RESUME = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self, ctx: Any, trace: Any, runtime: Any, endpoint: str, secret: str, mcp_urls: dict[str, str], data: Any
    ) -> Any:
        system, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system}] if system else []
        messages += (
            [{"role": "user", "content": prompt}] if isinstance(prompt, str) else map(message_to_wire, prompt or [])
        )
        async with AsyncExitStack() as stack:
            tools = await _connect(mcp_urls, stack)
            offered = [
                {
                    "type": "function",
                    "function": {"name": name, "description": tool.description or "", "parameters": _schema(tool)},
                }
                for name, (_, tool) in tools.items()
            ]
            while True:
                body = {"model": ctx.model, "messages": messages} | ({"tools": offered} if offered else {})
                headers = {"Authorization": f"Bearer {secret}"}
                async with _http.get().post(f"{endpoint}/chat/completions", json=body, headers=headers) as response:
                    if response.status != 200:  # also how verifiers ends a rollout at one of its limits
                        return ProgramResult(exit_code=1, stdout="", stderr=await response.text())
                    messages.append(message := (await response.json())["choices"][0]["message"])
                if not message.get("tool_calls"):
                    return ProgramResult(exit_code=0, stdout="", stderr="")
                for call in message["tool_calls"]:
                    result = await _call(tools, call["function"])
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})


async def _connect(urls: dict[str, str], stack: AsyncExitStack) -> dict[str, tuple[Any, Any]]:
    """Each tool's MCP session and description, by the name that the model sees."""
    tools = {}
    for server, url in urls.items():
        read, write, *_ = await stack.enter_async_context(streamable_http_client(url))
        session = await stack.enter_async_context(ClientSession(read, write))
        await session.initialize()
        for tool in (await session.list_tools()).tools:
            tools[f"{server}_{tool.name}" if server else tool.name] = session, tool
    return tools


def _schema(tool: Any) -> Any:
    return tool.model_dump(by_alias=True)["inputSchema"]  # the attribute's name depends on the version of mcp


async def _call(tools: dict[str, tuple[Any, Any]], function: dict[str, str]) -> str:
    if function["name"] not in tools:
        return f"There is no tool named {function['name']}."
    session, tool = tools[function["name"]]
    result = await session.call_tool(tool.name, json.loads(function["arguments"]))
    return "\n".join(part.text if part.type == "text" else f"[{part.type}]" for part in result.content)
