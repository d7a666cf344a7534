"""This ASGI middleware guards vLLM's routes. It runs in vLLM's interpreter, so it imports only the standard library.

vLLM's key covers /v1 alone, and not the routes that pause it or replace its weights. And nothing in its responses
shows that it has restarted, and so lost the weights that it was given.
"""

import hmac
import os
import secrets
from typing import Any

BOOT_ID = secrets.token_hex(8)  # a client that sees it change knows that the server has restarted
BOOT_ID_HEADER = b"x-tercet-life"


def is_authorized(authorization: bytes) -> bool:
    """Tells whether an Authorization header holds the run's key. If the run has no key, every request may pass."""
    key = os.environ.get("VLLM_API_KEY")
    if not key:
        return True
    return hmac.compare_digest(authorization, f"Bearer {key}".encode())


class Guard:
    """Refuses every request that lacks the run's key, and adds the server's boot id to the other responses."""

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        async def send_with_boot_id(message: dict[str, Any]) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (BOOT_ID_HEADER, BOOT_ID.encode())]
            await send(message)

        if scope["type"] == "lifespan" or is_authorized(_authorization(scope)):
            await self._app(scope, receive, send_with_boot_id)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body", "body": b"this needs the run's key"})


def _authorization(scope: dict[str, Any]) -> bytes:
    return dict(scope["headers"]).get(b"authorization", b"")
