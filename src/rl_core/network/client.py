"""The one client for both engines. It speaks only vLLM's documented routes."""

import asyncio
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp
import msgspec

from rl_core.config import Sampling
from rl_core.errors import RunError
from rl_core.messages import Turn, Weights
from rl_core.network import tls
from rl_core.network.auth import RUN_KEY, SERVER_KEY

MAX_CONNECTIONS = 1024
COHORT = "X-Tercet-Cohort"  # "NAME/SIZE": the embedded engine starts these requests together. vLLM ignores it
BOOT_ID = "X-Tercet-Life"  # differs with each start of a server that Tercet has started
ADMIN_TIMEOUT = aiohttp.ClientTimeout(total=600)


class InferenceError(RunError):
    """A request to an inference server has failed. `http_status` is that of its answer, if it gave one."""

    def __init__(self, message: str, http_status: int | None = None) -> None:
        super().__init__(message)
        self.http_status = http_status


class ServerLost(InferenceError):
    """The request was sound, but the server has died, or has restarted and forgotten its weights."""


class KeyRefused(InferenceError):
    """The server wants another key."""


class InferenceClient:
    def __init__(self, address: str) -> None:
        """`address` is a URL, with or without /v1, or the path of a Unix socket."""
        self.address, self._boot_id = address, ""
        # vLLM closes a connection after 5 idle seconds, so we let go of it first.
        pool: dict[str, Any] = {"limit": MAX_CONNECTIONS, "keepalive_timeout": 2}
        local = address.startswith("/")
        self._root = "http://localhost" if local else address.rstrip("/").removesuffix("/v1")
        key = os.environ.get(SERVER_KEY)
        if self._root.startswith("https://") and os.environ.get(RUN_KEY):
            pool["ssl"] = tls.client_context(urlsplit(self._root).hostname or "")
        self._session = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(address, **pool) if local else aiohttp.TCPConnector(**pool),
            headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=aiohttp.ClientTimeout(sock_connect=30),  # a long turn is bounded by the launcher's stall_timeout
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def is_healthy(self) -> bool:
        try:
            await self._request("GET", "/health", timeout=aiohttp.ClientTimeout(total=10))
        except InferenceError:
            return False
        return True

    async def wait_until_healthy(self) -> None:
        while not await self.is_healthy():
            await asyncio.sleep(0.2)

    async def models(self) -> list[dict[str, Any]]:
        """The base model, then the loaded adapters."""
        return msgspec.json.decode(await self._request("GET", "/v1/models", timeout=ADMIN_TIMEOUT))["data"]

    async def activity(self) -> tuple[int, int]:
        """The tokens sampled so far, and the requests that the server has now."""
        text = (await self._request("GET", "/metrics")).decode(errors="replace")
        tokens, requests = (
            sum(map(float, re.findall(rf"^vllm:{name}(?:{{.*}})? (\S+)$", text, re.MULTILINE)))
            for name in ("generation_tokens_total", "num_requests_(?:running|waiting)")
        )
        return int(tokens), int(requests)

    async def load_adapter(self, name: str, path: Path) -> None:
        body = {"lora_name": name, "lora_path": str(path)}
        await self._request("POST", "/v1/load_lora_adapter", body, timeout=ADMIN_TIMEOUT)

    async def unload_adapter(self, name: str) -> None:
        await self._request("POST", "/v1/unload_lora_adapter", {"lora_name": name}, timeout=ADMIN_TIMEOUT)

    async def replace_weights(self, path: Path) -> None:
        """Requests in flight go on under the new weights, with the keys and values that they have."""
        await self._request("POST", "/pause?mode=keep&clear_cache=false", timeout=ADMIN_TIMEOUT)
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(path)}}
        await self._request("POST", "/collective_rpc", call)
        await self._request("POST", "/resume", timeout=ADMIN_TIMEOUT)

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
    ) -> Turn:
        """Whole weights are `served_as` the base model. Their own name then salts the prefix cache."""
        body = {
            "model": served_as or weights.name,
            **({"cache_salt": weights.name} if served_as and weights.name else {}),
            "prompt": prompt_ids,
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
            "return_token_ids": True,
            # A field left out would come from the model's generation_config.json, unknown to the trainer.
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
        }
        answer = await self._request("POST", "/v1/completions", body, headers={COHORT: cohort} if cohort else None)
        choice = msgspec.json.decode(answer)["choices"][0]
        if (reason := choice["finish_reason"]) not in ("stop", "length"):
            raise ServerLost(f'the inference server gave up on a request (finish_reason "{reason}")')
        ids, logprobs = choice.get("token_ids"), choice["logprobs"]["token_logprobs"]
        if not ids or len(ids) != len(logprobs):
            raise InferenceError("the inference server did not return the sampled token ids, each with a logprob")
        if not all(logprob is not None and math.isfinite(logprob) for logprob in logprobs):
            raise InferenceError("the inference server returned a logprob that is not finite")
        return Turn(prompt_ids, ids, logprobs, reason, weights.version)

    async def _request(self, method: str, route: str, body: Any = None, **options: Any) -> bytes:
        data, boot_id = None if body is None else msgspec.json.encode(body), self._boot_id
        try:
            async with self._session.request(method, self._root + route, data=data, **options) as response:
                answer = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ServerLost(f"no answer from the inference server at {self.address}: {error!r}") from error
        self._boot_id = response.headers.get(BOOT_ID, boot_id)
        if boot_id and boot_id != self._boot_id:  # it would answer from the base model, without complaint
            raise ServerLost(f"the inference server at {self.address} has restarted")
        if response.status != 200:
            detail = answer.decode(errors="replace")[:1000]
            is_lost = response.status >= 500 or response.status in (404, 408, 429)
            kind = ServerLost if is_lost else KeyRefused if response.status in (401, 403) else InferenceError
            raise kind(
                f"the inference server answered {route} with status {response.status}: {detail}", response.status
            )
        return answer
