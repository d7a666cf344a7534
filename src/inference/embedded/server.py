"""Answers the part of vLLM's HTTP API that Tercet uses, on behalf of the embedded engine."""

import asyncio
import ssl
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
from aiohttp import web
from safetensors import SafetensorError

from inference import guard
from inference.embedded.bodies import (
    AdapterBody,
    CompletionBody,
    DetokenizeBody,
    GenerateBody,
    ReloadBody,
    SamplingParams,
)
from inference.embedded.cohorts import CohortGate
from inference.embedded.engine import Engine
from inference.embedded.images import ImageExpander
from inference.embedded.lora import Adapter
from inference.embedded.request import Request
from rl_core.errors import InputError
from rl_core.images.tokens import image_spans
from rl_core.network import tls
from rl_core.network.client import BOOT_ID, COHORT, SCORE_FROM


class _UnknownModel(Exception):
    """A request names neither the base model nor an adapter that is loaded."""


class EngineServer:
    """Turns HTTP requests into the engine's requests, and keeps the adapters that are loaded."""

    def __init__(
        self, engine: Engine, tokenizer: Any, base_name: str, max_seq_len: int, images: ImageExpander | None = None
    ) -> None:
        self._images = images
        self._engine = engine
        self._tokenizer = tokenizer
        self._max_seq_len = max_seq_len
        self._cohort_gate = CohortGate(engine.submit)
        self._sleep_thread = ThreadPoolExecutor(1)  # so that sleeping and waking never overlap
        self._adapter_layers = engine.runner.adapters
        self._vocabulary_size = engine.runner.model.get_input_embeddings().num_embeddings
        self._models: dict[str, Adapter | None] = {base_name: None}

    async def start(self, address: str, socket_dir: str) -> web.AppRunner:
        """Listens on `address`, which is an HTTPS URL or the path of a Unix socket."""
        app = web.Application(middlewares=[_guard], client_max_size=2**30)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/inference/v1/generate", self._generate)
        app.router.add_post("/detokenize", self._detokenize)
        app.router.add_post("/v1/load_lora_adapter", self._load_adapter)
        app.router.add_post("/v1/unload_lora_adapter", self._unload_adapter)
        app.router.add_post("/pause", self._pause)
        app.router.add_post("/resume", self._resume)
        app.router.add_post("/sleep", self._sleep)
        app.router.add_post("/wake_up", self._wake_up)
        app.router.add_get("/is_sleeping", self._is_sleeping)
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
        request = self._new_request(body.model, body.prompt, body, body.cache_salt)
        if body.prompt_logprobs is not None:
            return _json({"choices": [{"prompt_logprobs": await self._score(request, http)}]})

        finish_reason = await self._sample(request, http)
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
        return _json({"model": body.model, "choices": [choice]})

    async def _generate(self, http: web.Request) -> web.Response:
        """Is like `_complete`, for a prompt with images."""
        body = msgspec.json.decode(await http.read(), type=GenerateBody)
        if not self._images:
            raise InputError("this model sees no images")
        urls = [part.url for part in body.content_parts]
        prompt, files = await asyncio.to_thread(self._images.expand, body.token_ids, urls)
        request = self._new_request(body.model, prompt, body.sampling_params, body.cache_salt)
        request.images = files
        usage = {"prompt_tokens": len(prompt)}
        if body.sampling_params.prompt_logprobs is not None:
            return _json({"prompt_logprobs": await self._score(request, http), "usage": usage})

        finish_reason = await self._sample(request, http)
        logprobs = {"content": [{"logprob": logprob} for logprob in request.logprobs]}
        choice = {"index": 0, "finish_reason": finish_reason, "token_ids": request.sampled_ids, "logprobs": logprobs}
        return _json({"choices": [choice], "usage": usage})

    def _new_request(self, model: str, prompt: list[int], settings: SamplingParams, cache_salt: str) -> Request:
        if model not in self._models:
            raise _UnknownModel(f"the model {model} does not exist")
        if len(prompt) + settings.max_tokens > self._max_seq_len:
            raise InputError(f"the prompt and max_tokens exceed the context length of {self._max_seq_len} tokens")
        if max(prompt) >= self._vocabulary_size:
            raise InputError(f"token id {max(prompt)} is out of vocabulary")
        return Request(
            prompt_ids=prompt,
            adapter=self._models[model],
            max_tokens=settings.max_tokens,
            temperature=settings.temperature,
            top_k=settings.top_k,
            top_p=settings.top_p,
            seed=settings.seed,
            cache_salt=cache_salt,
            should_stop=self._stop_condition(settings),
        )

    async def _sample(self, request: Request, http: web.Request) -> str:
        self._cohort_gate.submit(request, http.headers.get(COHORT, ""))
        return await asyncio.wrap_future(request.finish_reason)

    async def _score(self, whole: Request, http: web.Request) -> list[Any]:
        """Returns vLLM's prompt_logprobs, from the position that a header names.

        From there on the prompt is fed as if it were sampled, so that all before it can come from the KV cache.
        An image cannot be fed so, and the text after one is therefore a request of its own.
        """
        ids = whole.prompt_ids
        first = int(http.headers.get(SCORE_FROM, 1))
        if not 0 < first < len(ids):
            raise InputError("the prompt has no token to score")
        scored: list[Any] = [None] * len(ids)
        spans = [span for span in image_spans(ids) if span.end >= first]
        starts = [first, *(span.end + 1 for span in spans)]  # the token after an image is the template's
        ends = [*(span.start for span in spans), len(ids)]
        for start, end in zip(starts, ends, strict=True):
            if start < end:
                request = Request(ids[:start], whole.adapter, end - start, cache_salt=whole.cache_salt)
                request.forced_ids, request.images = ids[start:end], whole.images
                self._engine.submit(request)
                await asyncio.wrap_future(request.finish_reason)
                pairs = zip(request.forced_ids, request.logprobs, strict=True)
                scored[start:end] = [{str(token): {"logprob": logprob}} for token, logprob in pairs]
        return scored

    async def _detokenize(self, http: web.Request) -> web.Response:
        body = msgspec.json.decode(await http.read(), type=DetokenizeBody)
        return web.json_response({"prompt": self._tokenizer.decode(body.tokens)})

    def _stop_condition(self, body: SamplingParams) -> Callable[[list[int]], bool]:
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

    def _decode(self, ids: list[int], body: SamplingParams) -> str:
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

    async def _sleep(self, http: web.Request) -> web.Response:
        if (http.query.get("level"), http.query.get("mode")) != ("1", "wait"):
            return _error(400, "only level=1 with mode=wait is supported")
        await asyncio.get_running_loop().run_in_executor(self._sleep_thread, self._engine.sleep)
        return web.Response()

    async def _wake_up(self, _: web.Request) -> web.Response:
        await asyncio.get_running_loop().run_in_executor(self._sleep_thread, self._engine.wake_up)
        return web.Response()

    async def _is_sleeping(self, _: web.Request) -> web.Response:
        return _json({"is_sleeping": self._engine.is_sleeping})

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
    except _UnknownModel as error:
        response = _error(404, str(error))
    except (msgspec.DecodeError, InputError) as error:
        response = _error(400, str(error))
    response.headers[BOOT_ID] = guard.BOOT_ID
    return response


def _json(answer: Any) -> web.Response:
    return web.Response(body=msgspec.json.encode(answer), content_type="application/json")


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message, "code": status}}, status=status)
