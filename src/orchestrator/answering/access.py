"""This middleware refuses web pages, and clients without the key if there is one. It words errors as OpenAI does."""

import hmac
import os

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from rl_core.errors import ExplainedError, InputError

LOCAL_HOSTS = ("127.0.0.1", "localhost", "::1")


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def error_body(message: str) -> dict[str, object]:
    return {"error": {"message": message}}


def guard(api_key_var: str) -> Middleware:
    expected = f"Bearer {os.environ[api_key_var]}".encode() if api_key_var else b""

    def check(request: web.Request) -> None:
        if request.url.host not in LOCAL_HOSTS or "Origin" in request.headers:
            raise ApiError(403, "This endpoint answers only as 127.0.0.1 or localhost, and not to web pages.")
        sent = request.headers.get("Authorization", "").encode(errors="replace")
        if expected and not hmac.compare_digest(sent, expected):
            raise ApiError(401, "The API key is wrong.")

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            check(request)
            return await handler(request)
        except ApiError as error:
            return web.json_response(error_body(str(error)), status=error.status)
        except web.HTTPNotFound:
            return web.json_response(error_body("There are only /v1/models and /v1/chat/completions."), status=404)
        except (InputError, msgspec.DecodeError) as error:
            return web.json_response(error_body(str(error)), status=400)
        except ExplainedError as error:
            return web.json_response(error_body(str(error)), status=500)

    return middleware
