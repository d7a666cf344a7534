"""The inference servers answer a request as a whole. To stream, a reply is sampled in pieces, each after the last."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from orchestrator.generation.replica import SampleRequest
from orchestrator.generation.sampler import Sampler
from orchestrator.worker.protocol import Json
from rl_core.messages import Turn

MIN_PIECE_TOKENS = 4
MAX_PIECE_TOKENS = 32  # the embedded engine reads the whole prompt again for each piece
TEXT_FIELDS = ("reasoning_content", "content")


@dataclass
class PiecewiseSampler(Sampler):
    on_piece: Callable[[Turn], Awaitable[None]] | None = None  # it gets the turn so far, unless that is complete

    async def _sample(self, group: int | str, request: SampleRequest) -> Turn:
        turn = Turn(request.prompt_ids, [], [], "length", 0)
        while True:
            piece = await super()._sample(group, self._next_piece(request, turn.sampled_ids))
            turn.sampled_ids += piece.sampled_ids
            turn.logprobs += piece.logprobs
            text = self.chat.decode(turn.sampled_ids)
            if piece.finish_reason == "stop" or any(stop in text for stop in request.sampling.stop):
                turn.finish_reason = "stop"
            if turn.finish_reason == "stop" or len(turn.sampled_ids) >= request.sampling.max_tokens:
                return turn
            if self.on_piece:
                await self.on_piece(turn)

    def _next_piece(self, request: SampleRequest, sampled_ids: list[int]) -> SampleRequest:
        size = min(max(len(sampled_ids) // 2, MIN_PIECE_TOKENS), MAX_PIECE_TOKENS)
        max_tokens = min(size, request.sampling.max_tokens - len(sampled_ids))
        ids = request.prompt_ids + sampled_ids
        return replace(
            request,
            prompt_ids=ids,
            sampling=request.sampling.model_copy(update={"max_tokens": max_tokens}),
            seed=request.seed + len(sampled_ids),
            with_images=self.chat.for_server(ids),
        )


class MessageDeltas:
    """Turns a growing message into deltas. It holds back what may yet prove to be a tag, or part of a stop string."""

    def __init__(self, stops: list[str]) -> None:
        self._held_back = max(map(len, stops), default=0)
        self._previous = dict.fromkeys(TEXT_FIELDS, "")
        self._sent = dict.fromkeys(TEXT_FIELDS, "")

    def of_partial(self, message: Json) -> Json:
        settled = {}
        for name in TEXT_FIELDS:
            text = message.get(name) or ""
            unchanged = self._previous[name] if text.startswith(self._previous[name]) else ""
            settled[name] = unchanged[: max(len(text) - self._held_back, 0)].rstrip("\ufffd").rstrip()
            self._previous[name] = text
        return self._unsent(settled)

    def of_whole(self, message: Json) -> Json:
        delta = self._unsent(message)
        if calls := message.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
        return delta

    def _unsent(self, message: Json) -> Json:
        delta = {}
        for name in TEXT_FIELDS:
            if unsent := (message.get(name) or "")[len(self._sent[name]) :]:
                delta[name] = unsent
                self._sent[name] += unsent
        return delta
