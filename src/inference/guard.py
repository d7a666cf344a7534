"""ASGI middleware for vLLM. It runs in vLLM's interpreter, so it imports only the standard library.

vLLM's own key covers /v1 alone, and not the routes that pause it or replace its weights. And nothing in its answers
shows that it has restarted, and so lost the weights that it was given.
"""

import hmac
import os
import secrets
from typing import Any

BOOT_ID = secrets.token_hex(8)


def admits(authorization: bytes) -> bool:
    key = os.environ.get("VLLM_API_KEY")
    return not key or hmac.compare_digest(authorization, f"Bearer {key}".encode())


class Guard:
    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        async def stamp(message: dict[str, Any]) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (b"x-tercet-life", BOOT_ID.encode())]
            await send(message)

        if scope["type"] == "lifespan" or admits(dict(scope["headers"]).get(b"authorization", b"")):
            await self._app(scope, receive, stamp)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body", "body": b"this needs the run's key"})
