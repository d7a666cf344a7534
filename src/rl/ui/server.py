"""`rl ui`: serves the page, its API, and the files that go up and down."""

import argparse
import asyncio
import inspect
import json
import socket
import zipfile
from importlib.metadata import distribution
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

import msgspec
from aiohttp import web

from rl.jobs import home
from rl.jobs.run import Run
from rl.ui import access, uploads
from rl.ui.routes import ROUTES, folder_of
from rl.ui.setups import Setup
from rl_core import files
from rl_core.errors import InputError, RunError

STATIC = Path(__file__).with_name("static")


def ui_command(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("rl ui", description="Serves the web page, on this machine alone.")
    parser.add_argument("--port", type=int, default=home.DEFAULT_PORT, help=f"default: {home.DEFAULT_PORT}; 0: any")
    port = parser.parse_args(arguments).port
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on port {port}: {error}. Choose another --port.") from None
    files.replace_file(home.made() / "ui.json", json.dumps({"format": 1, "port": listener.getsockname()[1]}).encode())
    print(f"Open {home.page_url()}?token={access.token()}\nJobs go on when this ends.", flush=True)
    web.run_app(application(), sock=listener, print=None, access_log=None, shutdown_timeout=1)


def application() -> web.Application:
    app = web.Application(middlewares=[access.guard(access.token()), _explain], client_max_size=2**22)
    app.on_response_prepare.append(access.add_headers)
    app.add_routes(
        [
            web.get("/", _page),
            web.static("/bokeh", str(distribution("bokeh").locate_file("bokeh/server/static/js"))),
            web.static("/static", STATIC),
            web.post("/api/upload", _upload),
            web.post("/api/export", _export),
            web.get("/api/download", _download),
            web.route("*", "/api/{name}", _call),
        ]
    )
    return app


@web.middleware
async def _explain(request: web.Request, handler: Any) -> web.StreamResponse:
    try:
        return await handler(request)
    except (InputError, RunError, msgspec.DecodeError) as error:
        return web.Response(status=400, text=str(error))


async def _page(request: web.Request) -> web.FileResponse:
    return web.FileResponse(STATIC / "index.html")


async def _call(request: web.Request) -> web.Response:
    if not (function := ROUTES.get((request.method, request.match_info["name"]))):
        raise web.HTTPNotFound
    given = dict(request.query) if request.method == "GET" else msgspec.json.decode(await request.read())
    parameters = inspect.signature(function).parameters.values()
    fields: Any = [(it.name, it.annotation, *[it.default] * (it.default is not it.empty)) for it in parameters]
    arguments = msgspec.convert(given, msgspec.defstruct("arguments", fields), strict=False)
    answer = await asyncio.to_thread(function, **msgspec.structs.asdict(arguments))
    return web.Response(body=msgspec.json.encode(answer), content_type="application/json")


async def _upload(request: web.Request) -> web.Response:
    if request.content_length is None or request.content_length > uploads.MAX_BYTES:
        text = f"An upload must state its size, and the limit is {uploads.MAX_BYTES // 2**20} MiB."
        return web.Response(status=413, text=text, headers={"Connection": "close"})
    kind, name = (request.query.get(key, "") for key in ("kind", "name"))
    if "Content-Encoding" in request.headers:  # its size would not be the stated one
        raise web.HTTPUnsupportedMediaType
    return web.json_response(await uploads.store(kind, name, request.content.iter_chunked(2**20)))


async def _export(request: web.Request) -> web.Response:
    setup = msgspec.json.decode(await request.read(), type=Setup)
    name, data = await asyncio.to_thread(setup.export, request.query.get("kind", ""), "with_data" in request.query)
    return web.Response(body=data, headers=_attachment(name))


async def _download(request: web.Request) -> web.StreamResponse:
    run = Run(folder_of(request.query.get("id", "")).path)
    with TemporaryDirectory(prefix=".download-", dir=run.path) as scratch:
        made = await asyncio.to_thread(run.download, Path(scratch, "weights"))
        with Path(await asyncio.to_thread(_zip, made)).open("rb") as file:
            response = web.StreamResponse(headers=_attachment(f"{run.id}.zip"))
            await response.prepare(request)
            while chunk := file.read(2**20):
                await response.write(chunk)
    return response


def _zip(folder: Path) -> Path:
    """Weights do not compress."""
    with zipfile.ZipFile(target := folder.with_suffix(".zip"), "w") as archive:
        for path in sorted(folder.rglob("*")):
            archive.write(path, path.relative_to(folder))
    return target


def _attachment(name: str) -> dict[str, str]:
    disposition = f"attachment; filename*=UTF-8''{quote(name, safe='')}"
    return {"Content-Disposition": disposition, "Content-Type": "application/octet-stream"}
