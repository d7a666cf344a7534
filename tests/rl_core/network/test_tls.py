import ssl

from aiohttp import web
from aiohttp.test_utils import TestServer

from rl_core.network import tls
from rl_core.network.client import InferenceClient


async def test_a_client_trusts_only_a_server_that_has_the_runs_key(tmp_path, monkeypatch):
    async def health(request):
        return web.Response()

    monkeypatch.setenv("TERCET_KEY", "the key of this run")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(tls.write_server_file(tmp_path, "127.0.0.1"))
    app = web.Application()
    app.router.add_get("/health", health)
    server = TestServer(app, host="127.0.0.1")
    await server.start_server(ssl=context)
    async with server:
        for key, is_trusted in (("the key of this run", True), ("the key of another run", False)):
            monkeypatch.setenv("TERCET_KEY", key)
            async with InferenceClient(str(server.make_url(""))) as client:
                assert await client.is_healthy() == is_trusted
