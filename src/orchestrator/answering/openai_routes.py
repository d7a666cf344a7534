"""These are the routes of OpenAI's API that `rl serve` has: the list of models, and chat completions."""

import asyncio
import secrets
import time
from dataclasses import replace

import msgspec
from aiohttp import web

from orchestrator.answering.access import ApiError, error_body
from orchestrator.answering.requests import ChatCompletionRequest, checked, choose_model, read_request
from orchestrator.answering.streaming import MessageDeltas, PiecewiseSampler
from orchestrator.generation.sampler import Sampler
from orchestrator.worker.protocol import Json, Reply, TurnRequest
from rl_core.images.store import ImageStore
from rl_core.messages import Turn


class OpenAIRoutes:
    def __init__(self, samplers: dict[str, Sampler], images: ImageStore) -> None:
        self._samplers = samplers
        self._images = images

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/v1/models", self._models), web.post("/v1/chat/completions", self._chat_completions)]

    async def _models(self, _: web.Request) -> web.Response:
        models = [{"id": name, "object": "model", "created": 0, "owned_by": "tercet"} for name in self._samplers]
        return web.json_response({"object": "list", "data": models})

    async def _chat_completions(self, http_request: web.Request) -> web.StreamResponse:
        request = read_request(await http_request.read())
        sampler = choose_model(self._samplers, request.model)
        seed = secrets.randbits(63) if request.seed is None else request.seed
        sampler = replace(sampler, sampling=request.sampling(sampler), seed=seed)
        tools = [] if request.tool_choice == "none" else request.tools
        turn_request = TurnRequest(0, 0, 0, self._images.with_references(request.chat()), tools)
        header = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": request.model or next(iter(self._samplers)),
        }
        if request.stream:
            return await _CompletionStream(http_request, request, header).send_reply(sampler, turn_request)

        asked = [sampler.answer("api", replace(turn_request, rollout=index), []) for index in range(request.n)]
        replies = [checked(reply) for reply in await asyncio.gather(*asked)]
        choices = [
            {"index": index, "message": _message(reply, request), "finish_reason": _finish_reason(reply)}
            for index, reply in enumerate(replies)
        ]
        return web.json_response(header | {"object": "chat.completion", "choices": choices, "usage": _usage(replies)})


class _CompletionStream:
    """Sends one reply as server-sent events. The response begins with the first, so that an error has its status."""

    def __init__(self, http_request: web.Request, request: ChatCompletionRequest, header: Json) -> None:
        self._http_request = http_request
        self._request = request
        self._header = header | {"object": "chat.completion.chunk"}
        self._response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})

    async def send_reply(self, sampler: Sampler, turn_request: TurnRequest) -> web.StreamResponse:
        deltas = MessageDeltas(sampler.sampling.stop + sampler.chat.stop_strings(turn_request.messages))

        async def send_piece(turn: Turn) -> None:
            message = sampler.chat.parse_reply(turn_request, turn.prompt_ids, turn.sampled_ids, is_cut_off=True)
            await self._send_delta(deltas.of_partial(message))

        if not turn_request.tools:  # only the whole reply shows which of its text is a call
            sampler = PiecewiseSampler(**vars(sampler), on_piece=send_piece)
        try:
            reply = checked(await sampler.answer("api", turn_request, []))
        except ApiError as error:
            if not self._response.prepared:
                raise
            await self._send(error_body(str(error)))
            return self._response
        await self._send_delta(deltas.of_whole(_message(reply, self._request)), _finish_reason(reply))
        if self._request.stream_options.include_usage:
            await self._send(self._header | {"choices": [], "usage": _usage([reply])})
        await self._response.write(b"data: [DONE]\n\n")
        return self._response

    async def _send_delta(self, delta: Json, finish_reason: str | None = None) -> None:
        if not self._response.prepared:
            await self._response.prepare(self._http_request)
            delta = {"role": "assistant", "content": ""} | delta
        if delta or finish_reason:
            await self._send(self._header | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})

    async def _send(self, event: Json) -> None:
        await self._response.write(b"data: " + msgspec.json.encode(event) + b"\n\n")


def _message(reply: Reply, request: ChatCompletionRequest) -> Json:
    """In OpenAI's API, a reply leaves out the stop string that the request named."""
    content = reply.message["content"]
    for stop in request.stops:
        content, _, _ = content.partition(stop)
    return reply.message | {"content": content}


def _finish_reason(reply: Reply) -> str:
    return "tool_calls" if reply.message.get("tool_calls") else reply.finish_reason


def _usage(replies: list[Reply]) -> Json:
    prompt = len(replies[0].prompt_ids)
    sampled = sum(len(reply.sampled_ids) for reply in replies)
    return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}
