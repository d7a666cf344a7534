"""Serves the page, its API, and the files that are uploaded and downloaded."""

import asyncio
import inspect
import socket
import zipfile
from collections.abc import Callable
from importlib.metadata import distribution
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from rl.export.export import export, find_saved_weights
from rl.jobs import home
from rl.jobs.run import Run
from rl.ui import access, uploads
from rl.ui.routes import ROUTES, SMOKE_TESTS, folder_of
from rl.ui.setups import Setup
from rl_core.errors import InputError, RunError

STATIC = Path(__file__).with_name("static")
MAX_JSON_BYTES = 2**22
CHUNK_BYTES = 2**20


def serve(port: int) -> None:
    """Prints the page's link, and serves it to this machine alone until the process is interrupted."""
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on port {port}: {error}. Choose another --port.") from None
    _, chosen_port = listener.getsockname()
    home.record_page_port(chosen_port)
    print(f"Open {home.page_url()}?token={access.token()}\nJobs go on when this ends.", flush=True)
    try:
        web.run_app(application(), sock=listener, print=None, access_log=None, shutdown_timeout=1)
    finally:
        SMOKE_TESTS.cancel()


def application() -> web.Application:
    app = web.Application(middlewares=[access.guard(access.token()), _explain_errors], client_max_size=MAX_JSON_BYTES)
    app.on_response_prepare.append(access.add_headers)
    app.add_routes(
        [
            web.get("/", _page),
            web.static("/bokeh", str(distribution("bokeh").locate_file("bokeh/server/static/js"))),
            web.static("/static", STATIC),
            web.post("/api/upload", _upload),
            web.post("/api/export", _export),
            web.get("/api/download", _download),
            web.route("*", "/api/{name}", _call_route),
        ]
    )
    return app


@web.middleware
async def _explain_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (InputError, RunError, msgspec.DecodeError) as error:
        return web.Response(status=400, text=str(error))


async def _page(request: web.Request) -> web.FileResponse:
    return web.FileResponse(STATIC / "index.html")


async def _call_route(request: web.Request) -> web.Response:
    functions = {function.__name__: function for function in ROUTES.get(request.method, [])}
    function = functions.get(request.match_info["name"])
    if not function:
        raise web.HTTPNotFound
    fields = dict(request.query) if request.method == "GET" else msgspec.json.decode(await request.read())
    result = await asyncio.to_thread(function, **_arguments_for(function, fields))
    return web.Response(body=msgspec.json.encode(result), content_type="application/json")


def _arguments_for(function: Callable[..., Any], fields: Any) -> dict[str, Any]:
    """Converts a request's fields to the types of the function's parameters. Raises DecodeError if they do not fit."""
    schema: list[Any] = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.default is parameter.empty:
            schema.append((parameter.name, parameter.annotation))
        else:
            schema.append((parameter.name, parameter.annotation, parameter.default))
    arguments = msgspec.convert(fields, msgspec.defstruct("arguments", schema), strict=False)
    return msgspec.structs.asdict(arguments)


async def _upload(request: web.Request) -> web.Response:
    if request.content_length is None or request.content_length > uploads.MAX_BYTES:
        text = f"An upload must state its size, and the limit is {uploads.MAX_BYTES // 2**20} MiB."
        return web.Response(status=413, text=text, headers={"Connection": "close"})
    if "Content-Encoding" in request.headers:  # its size would not be the stated one
        raise web.HTTPUnsupportedMediaType
    kind = request.query.get("kind", "")
    name = request.query.get("name", "")
    return web.json_response(await uploads.store(kind, name, request.content.iter_chunked(CHUNK_BYTES)))


async def _export(request: web.Request) -> web.Response:
    setup = msgspec.json.decode(await request.read(), type=Setup)
    name, data = await asyncio.to_thread(setup.export, request.query.get("kind", ""), "with_data" in request.query)
    return web.Response(body=data, headers=_attachment(name))


async def _download(request: web.Request) -> web.StreamResponse:
    run = Run(folder_of(request.query.get("id", "")).path)
    saved = await asyncio.to_thread(find_saved_weights, run.path, None)
    with TemporaryDirectory(prefix=".download-", dir=run.path) as scratch:
        weights = Path(scratch, "weights")
        await asyncio.to_thread(export, saved.folder, weights)
        archive = await asyncio.to_thread(_zip, weights)
        with archive.open("rb") as file:
            response = web.StreamResponse(headers=_attachment(f"{run.id}-step-{saved.step}.zip"))
            await response.prepare(request)
            while chunk := file.read(CHUNK_BYTES):
                await response.write(chunk)
    return response


def _zip(folder: Path) -> Path:
    """Packs the folder into a zip file beside it. It does not compress, since weights would hardly shrink."""
    target = folder.with_suffix(".zip")
    with zipfile.ZipFile(target, "w") as archive:
        for path in sorted(folder.rglob("*")):
            archive.write(path, path.relative_to(folder))
    return target


def _attachment(name: str) -> dict[str, str]:
    disposition = f"attachment; filename*=UTF-8''{quote(name, safe='')}"
    return {"Content-Disposition": disposition, "Content-Type": "application/octet-stream"}
