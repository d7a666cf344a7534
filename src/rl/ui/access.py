"""Decides who may use the page. Launching runs code, so it takes a token, and no other site may act for the user."""

import hmac
import secrets

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from rl_core import files
from rl_core.home import make_folder

HEADERS = {
    # Bokeh sets styles. Nothing else may be inline, and nothing comes from elsewhere.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    "frame-ancestors 'none'; form-action 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
COOKIE_SECONDS = 30 * 86400
LOCAL_HOSTS = ("127.0.0.1", "localhost", "::1")


def token() -> str:
    """Returns the user's token. It lasts until its file is deleted, so that a browser needs to be given it once."""
    path = make_folder() / "ui-token"
    if not path.exists():
        files.write_private(path, secrets.token_urlsafe(32))
    return path.read_text().strip()


def guard(expected_token: str) -> Middleware:
    """Returns a middleware that refuses every request from another site, or without the token."""

    def is_token(text: str) -> bool:
        return bool(text) and hmac.compare_digest(text.encode(errors="replace"), expected_token.encode())

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.url.host not in LOCAL_HOSTS:
            raise web.HTTPForbidden(text="This page answers only as 127.0.0.1 or localhost.")
        if _comes_from_another_site(request):
            raise web.HTTPForbidden(text="Requests from other sites are refused.")

        cookie_name = f"tercet-{request.url.port}"
        if _opens_page(request) and is_token(request.query.get("token", "")):
            response = web.Response(status=303, headers={"Location": "/"})  # so that the token leaves the address bar
            response.set_cookie(cookie_name, expected_token, max_age=COOKIE_SECONDS, httponly=True, samesite="Lax")
            return response
        cookie = request.cookies.get(cookie_name, "")
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if not (is_token(cookie) or is_token(bearer)):
            raise web.HTTPUnauthorized(text="This page needs its token. Open the link that `rl ui` printed.")
        return await handler(request)

    return middleware


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(HEADERS)


def _opens_page(request: web.Request) -> bool:
    return request.method == "GET" and request.path == "/"


def _comes_from_another_site(request: web.Request) -> bool:
    if request.headers.get("Origin") not in (None, f"http://{request.host}"):
        return True
    if _opens_page(request):  # a link to the page may be followed from anywhere, such as a notebook
        return False
    return request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")
