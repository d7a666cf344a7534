"""verifiers v1 has no hook for a client, so it sends each model call to a local HTTP endpoint of ours."""

import socket
import time
from dataclasses import dataclass, field

from aiohttp import web

from orchestrator.worker.protocol import CallModel, Json, Reply

BACKLOG = 2048  # connections, since every rollout of a batch may connect at once
MAX_BODY_BYTES = 2**28


@dataclass
class AgentSession:
    """Holds one agent's way to the model within an episode, and the replies that it has got."""

    call_model: CallModel
    replies: list[Reply] = field(default_factory=list)


class ModelEndpoint:
    """Serves OpenAI's chat route, and hands each call to the rollout that it belongs to."""

    def __init__(self) -> None:
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=BACKLOG)
        host, port = self._socket.getsockname()
        self.url = f"http://{host}:{port}/v1"
        # The key is the random id of the agent's trace. No other program knows it, so it also serves as a password.
        self.sessions: dict[str, AgentSession] = {}

    async def start(self) -> None:
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        app.router.add_post("/v1/chat/completions", self._complete)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.SockSite(runner, self._socket, backlog=BACKLOG).start()

    async def _complete(self, request: web.Request) -> web.Response:
        session = self.sessions.get(request.headers.get("X-Session-ID", ""))
        if session is None:
            raise web.HTTPForbidden
        body = await request.json()
        if body.get("stream"):
            return _bad_request("Tercet does not stream")
        reply = await session.call_model(body["messages"], body.get("tools") or [])
        session.replies.append(reply)
        if not reply.error:
            return web.json_response(_to_chat_completion(reply, body["model"]))
        if reply.too_long:
            # These words make verifiers end the rollout as truncated.
            return _bad_request(f"context length: {reply.error}")
        return _bad_request(reply.error)


def _bad_request(text: str) -> web.Response:
    return web.json_response({"error": {"message": text}}, status=400)


def _to_chat_completion(reply: Reply, model: str) -> Json:
    finish_reason = "tool_calls" if "tool_calls" in reply.message else reply.finish_reason
    return {
        "id": str(reply.call),
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": reply.message, "finish_reason": finish_reason}],
        "usage": {
            "prompt_tokens": len(reply.prompt_ids),
            "completion_tokens": len(reply.sampled_ids),
            "total_tokens": len(reply.prompt_ids) + len(reply.sampled_ids),
        },
    }
