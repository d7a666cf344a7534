"""Answers the part of vLLM's HTTP API that Tercet uses, on behalf of the embedded engine."""

import asyncio
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import msgspec
from aiohttp import web
from msgspec import Meta
from safetensors import SafetensorError

from inference import guard
from inference.embedded.cohorts import CohortGate
from inference.embedded.engine import Engine
from inference.embedded.lora import Adapter
from inference.embedded.request import Request
from rl_core.errors import InputError
from rl_core.network import tls
from rl_core.network.client import BOOT_ID, COHORT, SCORE_FROM


class CompletionBody(msgspec.Struct, forbid_unknown_fields=True):
    model: str
    prompt: Annotated[list[Annotated[int, Meta(ge=0)]], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=1)] = 16
    temperature: Annotated[float, Meta(ge=0)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    seed: int | None = None
    stop: list[Annotated[str, Meta(min_length=1)]] = []
    stop_token_ids: list[int] = []
    skip_special_tokens: bool = True
    ignore_eos: bool = False
    logprobs: Literal[0] | None = None
    prompt_logprobs: Literal[0] | None = None  # such a request is scored, and samples nothing
    return_token_ids: bool = False
    cache_salt: str = ""
    # These are accepted only with the value at which they change nothing.
    min_p: Annotated[float, Meta(ge=0, le=0)] = 0.0
    repetition_penalty: Annotated[float, Meta(ge=1, le=1)] = 1.0
    presence_penalty: Annotated[float, Meta(ge=0, le=0)] = 0.0
    frequency_penalty: Annotated[float, Meta(ge=0, le=0)] = 0.0


class DetokenizeBody(msgspec.Struct, forbid_unknown_fields=True):
    model: str
    tokens: list[Annotated[int, Meta(ge=0, lt=2**32)]]


class AdapterBody(msgspec.Struct, forbid_unknown_fields=True):
    lora_name: str
    lora_path: str = ""


class ReloadBody(msgspec.Struct, forbid_unknown_fields=True):
    method: Literal["reload_weights"]
    kwargs: dict[Literal["weights_path"], str]


class EngineServer:
    """Turns HTTP requests into the engine's requests, and keeps the adapters that are loaded."""

    def __init__(self, engine: Engine, tokenizer: Any, base_name: str, max_seq_len: int) -> None:
        self._engine = engine
        self._tokenizer = tokenizer
        self._max_seq_len = max_seq_len
        self._cohort_gate = CohortGate(engine.submit)
        self._adapter_layers = engine.runner.adapters
        self._vocabulary_size = engine.runner.model.get_input_embeddings().num_embeddings
        self._models: dict[str, Adapter | None] = {base_name: None}

    async def start(self, address: str, socket_dir: str) -> web.AppRunner:
        """Listens on `address`, which is an HTTPS URL or the path of a Unix socket."""
        app = web.Application(middlewares=[_guard], client_max_size=2**26)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/detokenize", self._detokenize)
        app.router.add_post("/v1/load_lora_adapter", self._load_adapter)
        app.router.add_post("/v1/unload_lora_adapter", self._unload_adapter)
        app.router.add_post("/pause", self._pause)
        app.router.add_post("/resume", self._resume)
        app.router.add_post("/collective_rpc", self._reload_weights)
        app_runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await app_runner.setup()

        url = urlsplit(address)
        if url.scheme:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(tls.write_server_file(Path(socket_dir), url.hostname or ""))
            await web.TCPSite(app_runner, url.hostname, url.port, backlog=2048, ssl_context=context).start()
        else:
            await web.UnixSite(app_runner, address, backlog=2048).start()
        return app_runner

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _metrics(self, _: web.Request) -> web.Response:
        text = (
            f"vllm:generation_tokens_total {self._engine.sampled_tokens}\n"
            f"vllm:num_requests_running {self._engine.request_count}\n"
        )
        return web.Response(text=text)

    async def _list_models(self, _: web.Request) -> web.Response:
        models = [{"id": name, "max_model_len": self._max_seq_len} for name in self._models]
        return web.json_response({"data": models})

    async def _complete(self, http: web.Request) -> web.Response:
        body = msgspec.json.decode(await http.read(), type=CompletionBody)
        if body.model not in self._models:
            return _error(404, f"the model {body.model} does not exist")
        if len(body.prompt) + body.max_tokens > self._max_seq_len:
            return _error(400, f"the prompt and max_tokens exceed the context length of {self._max_seq_len} tokens")
        if max(body.prompt) >= self._vocabulary_size:
            return _error(400, f"token id {max(body.prompt)} is out of vocabulary")
        if body.prompt_logprobs is not None:
            return await self._score(body, first=int(http.headers.get(SCORE_FROM, 1)))

        request = Request(
            prompt_ids=body.prompt,
            adapter=self._models[body.model],
            max_tokens=body.max_tokens,
            temperature=body.temperature,
            top_k=body.top_k,
            top_p=body.top_p,
            seed=body.seed,
            cache_salt=body.cache_salt,
            should_stop=self._stop_condition(body),
        )
        self._cohort_gate.submit(request, http.headers.get(COHORT, ""))
        finish_reason = await asyncio.wrap_future(request.finish_reason)

        text = self._decode(request.sampled_ids, body)
        for stop in body.stop:
            text, _, _ = text.partition(stop)
        choice = {
            "index": 0,
            "text": text,
            "finish_reason": finish_reason,
            "token_ids": request.sampled_ids if body.return_token_ids else None,
            "logprobs": None if body.logprobs is None else {"token_logprobs": request.logprobs},
        }
        completion = msgspec.json.encode({"model": body.model, "choices": [choice]})
        return web.Response(body=completion, content_type="application/json")

    async def _score(self, body: CompletionBody, first: int) -> web.Response:
        """Feeds the prompt from `first` on as if it were sampled, so that all before it can come from the KV cache."""
        if not 0 < first < len(body.prompt):
            return _error(400, "the prompt has no token to score")
        forced_ids = body.prompt[first:]
        request = Request(
            prompt_ids=body.prompt[:first],
            adapter=self._models[body.model],
            max_tokens=len(forced_ids),
            cache_salt=body.cache_salt,
            forced_ids=forced_ids,
        )
        self._engine.submit(request)
        await asyncio.wrap_future(request.finish_reason)
        scored = [{token: {"logprob": logprob}} for token, logprob in zip(forced_ids, request.logprobs, strict=True)]
        return web.json_response({"choices": [{"prompt_logprobs": [None] * first + scored}]})

    async def _detokenize(self, http: web.Request) -> web.Response:
        body = msgspec.json.decode(await http.read(), type=DetokenizeBody)
        return web.json_response({"prompt": self._tokenizer.decode(body.tokens)})

    def _stop_condition(self, body: CompletionBody) -> Callable[[list[int]], bool]:
        """Returns a function that tells whether the sampled ids end in a stop token or a stop string."""
        stop_ids = set(body.stop_token_ids)
        if not body.ignore_eos:
            stop_ids.add(self._tokenizer.eos_token_id)
        # A token is at least one byte, so a new stop string lies within this many of the last tokens.
        tail_length = max((len(stop.encode()) + 1 for stop in body.stop), default=0)

        def should_stop(sampled_ids: list[int]) -> bool:
            if sampled_ids[-1] in stop_ids:
                return True
            if not body.stop:
                return False
            tail = self._decode(sampled_ids[-tail_length:], body)
            return any(stop in tail for stop in body.stop)

        return should_stop

    def _decode(self, ids: list[int], body: CompletionBody) -> str:
        return self._tokenizer.decode(
            ids, skip_special_tokens=body.skip_special_tokens, clean_up_tokenization_spaces=False
        )

    async def _load_adapter(self, http: web.Request) -> web.Response:
        body = msgspec.json.decode(await http.read(), type=AdapterBody)
        if body.lora_name in self._models:
            return _error(400, f"the adapter {body.lora_name} has already been loaded")
        try:
            adapter = await asyncio.to_thread(self._adapter_layers.read, body.lora_name, Path(body.lora_path))
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            return _error(400, f"cannot load the adapter in {body.lora_path}: {error}")
        self._models[body.lora_name] = adapter
        return web.Response(text="Success")

    async def _unload_adapter(self, http: web.Request) -> web.Response:
        body = msgspec.json.decode(await http.read(), type=AdapterBody)
        if self._models.get(body.lora_name) is None:  # the name is unknown, or is the base model's
            return _error(404, f"the adapter {body.lora_name} is not loaded")
        del self._models[body.lora_name]  # requests in flight still hold a reference to the adapter
        return web.Response(text="Success")

    async def _pause(self, http: web.Request) -> web.Response:
        if http.query.get("mode") != "keep":
            return _error(400, "only mode=keep is supported")
        self._engine.pause()
        return web.Response()

    async def _resume(self, _: web.Request) -> web.Response:
        self._engine.resume()
        return web.Response()

    async def _reload_weights(self, http: web.Request) -> web.Response:
        body = msgspec.json.decode(await http.read(), type=ReloadBody)
        try:
            await asyncio.to_thread(self._engine.replace_weights, Path(body.kwargs["weights_path"]))
        except (OSError, KeyError, InputError, SafetensorError) as error:
            return _error(400, f"cannot load the weights: {error}")
        return web.Response()


@web.middleware
async def _guard(request: web.Request, handler: Any) -> web.StreamResponse:
    """Does for this server what `Guard` does for vLLM, and answers a malformed body with status 400."""
    authorization = request.headers.get("Authorization", "").encode(errors="replace")
    if not guard.is_authorized(authorization):
        return _error(401, "this needs the run's key")
    try:
        response = await handler(request)
    except msgspec.DecodeError as error:
        response = _error(400, str(error))
    response.headers[BOOT_ID] = guard.BOOT_ID
    return response


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message, "code": status}}, status=status)
