"""One HTTP client serves both inference engines. It uses only vLLM's documented routes."""

import asyncio
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

import aiohttp
import msgspec

from rl_core.config import Sampling
from rl_core.errors import RunError
from rl_core.images.tokens import ServerPrompt
from rl_core.messages import Turn, Weights
from rl_core.network import tls
from rl_core.network.auth import RUN_KEY, SERVER_KEY

MAX_CONNECTIONS = 1024
COHORT = "X-Tercet-Cohort"  # "NAME/SIZE": the embedded engine starts these requests together. vLLM ignores it
SCORE_FROM = "X-Tercet-Score-From"  # the embedded engine scores no earlier position of a prompt. vLLM scores all
BOOT_ID = "X-Tercet-Life"  # this header differs with each start of a server that Tercet has started
ADMIN_TIMEOUT = aiohttp.ClientTimeout(total=600)
HEALTH_TIMEOUT = aiohttp.ClientTimeout(total=10)
DEFAULT_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30)  # a long turn is bounded by the launcher's stall_timeout
KEEPALIVE_SECONDS = 2  # vLLM closes a connection after 5 idle seconds, so we let go of it first


class InferenceError(RunError):
    """A request to an inference server has failed. `http_status` is that of its response, if it gave one."""

    def __init__(self, message: str, http_status: int | None = None) -> None:
        super().__init__(message)
        self.http_status = http_status


class ServerLost(InferenceError):
    """The request was sound, but the server has died, or has restarted and forgotten its weights."""


class KeyRefused(InferenceError):
    """The server wants another key."""


class ServerActivity(NamedTuple):
    sampled_tokens: int  # since the server started
    requests: int  # that are running or waiting now


class InferenceClient:
    """A client samples from one server and loads weights into it. It notices if that server restarts."""

    def __init__(self, address: str, foreign_key: str | None = None) -> None:
        """`address` is a URL, with or without /v1, or the path of a Unix socket.

        A server that is not the run's own has a `foreign_key`, which may be empty. It never gets the run's key.
        """
        self.address = address
        self._boot_id = ""

        options: dict[str, Any] = {"limit": MAX_CONNECTIONS, "keepalive_timeout": KEEPALIVE_SECONDS}
        connector: aiohttp.BaseConnector
        if address.startswith("/"):
            self._base_url = "http://localhost"
            connector = aiohttp.UnixConnector(address, **options)
        else:
            self._base_url = address.rstrip("/").removesuffix("/v1")
            if self._base_url.startswith("https://") and os.environ.get(RUN_KEY) and foreign_key is None:
                options["ssl"] = tls.client_context(urlsplit(self._base_url).hostname or "")
            connector = aiohttp.TCPConnector(**options)

        headers = {"Content-Type": "application/json"}
        api_key = os.environ.get(SERVER_KEY) if foreign_key is None else foreign_key
        if api_key:
            headers["Authorization"] = f"Bearer {api_key}"
        self._session = aiohttp.ClientSession(connector=connector, headers=headers, timeout=DEFAULT_TIMEOUT)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def is_healthy(self) -> bool:
        try:
            await self._request("GET", "/health", timeout=HEALTH_TIMEOUT)
        except InferenceError:
            return False
        return True

    async def wait_until_healthy(self) -> None:
        while not await self.is_healthy():
            await asyncio.sleep(0.2)

    async def models(self) -> list[dict[str, Any]]:
        """Returns the server's entry for the base model, and then one for each loaded adapter."""
        response = await self._request("GET", "/v1/models", timeout=ADMIN_TIMEOUT)
        return msgspec.json.decode(response)["data"]

    async def activity(self) -> ServerActivity:
        """Reads from the server's Prometheus metrics how much it has sampled, and how busy it is."""
        response = await self._request("GET", "/metrics")
        metrics = response.decode(errors="replace")
        sampled_tokens = _sum_metric(metrics, "generation_tokens_total")
        requests = _sum_metric(metrics, "num_requests_running") + _sum_metric(metrics, "num_requests_waiting")
        return ServerActivity(int(sampled_tokens), int(requests))

    async def load_adapter(self, name: str, path: Path) -> None:
        body = {"lora_name": name, "lora_path": str(path)}
        await self._request("POST", "/v1/load_lora_adapter", body, timeout=ADMIN_TIMEOUT)

    async def unload_adapter(self, name: str) -> None:
        await self._request("POST", "/v1/unload_lora_adapter", {"lora_name": name}, timeout=ADMIN_TIMEOUT)

    async def replace_weights(self, path: Path) -> None:
        """Loads a full model's weights. Requests in flight go on under them, with the KV cache that they have."""
        await self._request("POST", "/pause?mode=keep&clear_cache=false", timeout=ADMIN_TIMEOUT)
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(path)}}
        await self._request("POST", "/collective_rpc", call)
        await self._request("POST", "/resume", timeout=ADMIN_TIMEOUT)

    async def sleep(self) -> None:
        """Has the server finish its requests, move its weights to host memory and drop its KV cache."""
        if not await self.is_sleeping():
            await self._request("POST", "/sleep?level=1&mode=wait", timeout=ADMIN_TIMEOUT)

    async def wake_up(self) -> None:
        await self._request("POST", "/wake_up", timeout=ADMIN_TIMEOUT)

    async def is_sleeping(self) -> bool:
        response = await self._request("GET", "/is_sleeping", timeout=ADMIN_TIMEOUT)
        return msgspec.json.decode(response)["is_sleeping"]

    async def sample(
        self,
        weights: Weights,
        prompt_ids: list[int],
        sampling: Sampling,
        seed: int,
        stop_ids: Sequence[int] = (),
        ignore_eos: bool = False,
        cohort: str = "",
        served_as: str = "",
        with_images: ServerPrompt | None = None,
    ) -> Turn:
        """Samples one turn from these weights. A prompt that holds images is also given `with_images`.

        An adapter is served under its own name. A full fine-tune is `served_as` the base model, so its name salts the
        prefix cache instead, which keeps one version from using the cache of another.
        """
        settings = {
            "max_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": max(sampling.top_k, 0),
            "stop": sampling.stop,
            "stop_token_ids": stop_ids,
            "skip_special_tokens": False,  # a stop string may be one
            "ignore_eos": ignore_eos,
            "seed": seed,
            "logprobs": 0,
            # A field left out would come from the model's generation_config.json, unknown to the trainer.
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
        }
        body = _model_fields(served_as or weights.name, cache_salt=weights.name if served_as else "")
        headers = {COHORT: cohort} if cohort else None
        if with_images:
            answer = await self._generate(body, settings, with_images, len(prompt_ids), headers=headers)
            choice = answer["choices"][0]
            logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
        else:
            body |= settings | {"prompt": prompt_ids, "return_token_ids": True}
            response = await self._request("POST", "/v1/completions", body, headers=headers)
            choice = msgspec.json.decode(response)["choices"][0]
            logprobs = choice["logprobs"]["token_logprobs"]
        return _checked_turn(choice, logprobs, prompt_ids, weights.version)

    async def score(
        self, model: str, ids: list[int], first: int, cache_salt: str = "", with_images: ServerPrompt | None = None
    ) -> list[float]:
        """Returns the logprobs of `ids[first:]`, each given all before it, at temperature 1.

        Those of an image's tokens, and of the token after it, are given as 0.
        """
        settings = {"max_tokens": 1, "temperature": 1.0, "prompt_logprobs": 0}
        body = _model_fields(model, cache_salt)
        options = {"headers": {SCORE_FROM: str(first)}, "timeout": ADMIN_TIMEOUT}
        if with_images:
            return _read_scores(await self._generate(body, settings, with_images, len(ids), **options), ids, first)
        response = await self._request("POST", "/v1/completions", body | settings | {"prompt": ids}, **options)
        return _read_scores(msgspec.json.decode(response), ids, first)

    async def _generate(
        self, body: dict[str, Any], settings: dict[str, Any], prompt: ServerPrompt, length: int, **options: Any
    ) -> dict[str, Any]:
        """Uses the one route that takes both token ids and images. `length` is the prompt's, once it is expanded."""
        parts = [{"type": "image_url", "url": url, "uuid": key} for key, url in prompt.data_urls]
        body = body | {"token_ids": prompt.ids, "content_parts": parts, "sampling_params": settings}
        answer = msgspec.json.decode(await self._request("POST", "/inference/v1/generate", body, **options))
        if answer["usage"]["prompt_tokens"] != length:
            raise InferenceError(
                f"the server makes {answer['usage']['prompt_tokens']} tokens of a prompt with images, and the trainer "
                f"{length}. It needs the same model, and images.processor as its --mm-processor-kwargs"
            )
        return answer

    async def detokenize(self, model: str, ids: list[int]) -> str:
        response = await self._request("POST", "/detokenize", {"model": model, "tokens": ids}, timeout=ADMIN_TIMEOUT)
        return msgspec.json.decode(response)["prompt"]

    async def _request(self, method: str, route: str, body: Any = None, **options: Any) -> bytes:
        data = None if body is None else msgspec.json.encode(body)
        expected_boot_id = self._boot_id
        try:
            async with self._session.request(method, self._base_url + route, data=data, **options) as response:
                content = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ServerLost(
                f"no answer from the inference server at {self.address}: {str(error) or repr(error)}"
            ) from error

        self._boot_id = response.headers.get(BOOT_ID, expected_boot_id)
        if expected_boot_id and self._boot_id != expected_boot_id:
            # A restarted server would answer from the base model, without complaint.
            raise ServerLost(f"the inference server at {self.address} has restarted")
        if response.status != 200:
            raise _http_error(route, response.status, content)
        return content


def _model_fields(model: str, cache_salt: str) -> dict[str, Any]:
    return {"model": model, "cache_salt": cache_salt} if cache_salt else {"model": model}


def _checked_turn(choice: dict[str, Any], logprobs: list[float], prompt_ids: list[int], version: int) -> Turn:
    finish_reason = choice["finish_reason"]
    if finish_reason not in ("stop", "length"):
        raise ServerLost(f'the inference server gave up on a request (finish_reason "{finish_reason}")')
    sampled_ids = choice.get("token_ids")
    if not sampled_ids or len(sampled_ids) != len(logprobs):
        raise InferenceError("the inference server did not return the sampled token ids, each with a logprob")
    if not all(logprob is not None and math.isfinite(logprob) for logprob in logprobs):
        raise InferenceError("the inference server returned a logprob that is not finite")
    return Turn(prompt_ids, sampled_ids, logprobs, finish_reason, version)


def _read_scores(answer: dict[str, Any], ids: list[int], first: int) -> list[float]:
    try:
        by_position = answer.get("prompt_logprobs") or answer["choices"][0]["prompt_logprobs"]
        scored = zip(by_position[first:], ids[first - 1 : -1], ids[first:], strict=True)
        return [
            float(entry[str(token)]["logprob"]) if min(before, token) >= 0 else 0.0 for entry, before, token in scored
        ]
    except (LookupError, TypeError, ValueError):
        raise InferenceError("the server did not return prompt_logprobs for the given ids, as vLLM does") from None


def _http_error(route: str, status: int, content: bytes) -> InferenceError:
    detail = content.decode(errors="replace")[:1000]
    message = f"the inference server answered {route} with status {status}: {detail}"
    if status >= 500 or status in (404, 408, 429):  # 404 is the status for an adapter that the server has forgotten
        return ServerLost(message, status)
    if status in (401, 403):
        return KeyRefused(message, status)
    return InferenceError(message, status)


def _sum_metric(metrics: str, name: str) -> float:
    """Sums the Prometheus lines `vllm:NAME{labels} VALUE`, in which the labels are optional."""
    values = re.findall(rf"^vllm:{name}(?:{{.*}})? (\S+)$", metrics, re.MULTILINE)
    return sum(map(float, values))
