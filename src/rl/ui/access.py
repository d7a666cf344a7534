"""Who may use the page. Launching runs code, so it takes a token, and no other site may speak for the user."""

import hmac
import secrets
from typing import Any

from aiohttp import web

from rl.jobs import home

HEADERS = {
    # Bokeh sets styles. Nothing else may be inline, and nothing comes from elsewhere.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    "frame-ancestors 'none'; form-action 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
COOKIE_SECONDS = 30 * 86400


def token() -> str:
    """It lasts until its file is deleted, so that a run's `url` works in a browser that has shown it once."""
    if not (path := home.made() / "ui-token").exists():
        home.write_private(path, secrets.token_urlsafe(32))
    return path.read_text().strip()


def guard(expected: str) -> Any:
    def matches(given: str) -> bool:
        return bool(given) and hmac.compare_digest(given.encode(errors="replace"), expected.encode())

    @web.middleware
    async def middleware(request: web.Request, handler: Any) -> web.StreamResponse:
        if request.url.host not in ("127.0.0.1", "localhost", "::1"):
            raise web.HTTPForbidden(text="This page answers only as 127.0.0.1 or localhost.")
        opens_page = request.method == "GET" and request.path == "/"
        foreign = request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin") and not opens_page
        if foreign or request.headers.get("Origin") not in (None, f"http://{request.host}"):
            raise web.HTTPForbidden(text="Requests from other sites are refused.")
        cookie = f"tercet-{request.url.port}"
        if opens_page and matches(request.query.get("token", "")):
            response = web.Response(status=303, headers={"Location": "/"})  # so that it leaves the address bar
            response.set_cookie(cookie, expected, max_age=COOKIE_SECONDS, httponly=True, samesite="Lax")
            return response
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if not (matches(request.cookies.get(cookie, "")) or matches(bearer)):
            raise web.HTTPUnauthorized(text="This page needs its token. Open the link that `rl ui` printed.")
        return await handler(request)

    return middleware


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(HEADERS)
