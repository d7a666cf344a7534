"""This route answers `rl chat` and the page. The model gets the system prompt and the tools of its training."""

import secrets
from dataclasses import dataclass, replace
from functools import partial

import msgspec
from aiohttp import web

from orchestrator.answering.requests import checked, choose_model
from orchestrator.envs.client import EnvClient
from orchestrator.generation.conversation import chat_in
from orchestrator.generation.sampler import Sampler
from orchestrator.worker.protocol import Json, Reply, TurnRequest
from rl_core.config import Sampling


class _Question(msgspec.Struct):
    messages: list[Json]
    model: str = ""


@dataclass
class ChatRoute:
    samplers: dict[str, Sampler]
    sampling: Sampling
    environment: EnvClient | None  # a run of SFT has none

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/chat", self._chat)]

    async def _chat(self, request: web.Request) -> web.Response:
        """Returns the messages that follow the question: the model's, and any results of tools."""
        question = msgspec.json.decode(await request.read(), type=_Question)
        sampler = choose_model(self.samplers, question.model)
        answer_turn = partial(replace(sampler, sampling=self.sampling, seed=secrets.randbits(63)).answer, "chat")
        if self.environment:
            added = await chat_in(self.environment, question.messages, answer_turn)
        else:
            added = [await answer_turn(TurnRequest(0, 0, 0, question.messages), [])]
        messages = [checked(each).message if isinstance(each, Reply) else each for each in added]
        is_cut_off = any(isinstance(each, Reply) and each.finish_reason == "length" for each in added)
        return web.json_response({"messages": messages, "is_cut_off": is_cut_off})
