"""This module reads a request of OpenAI's chat API. It refuses a field that we lack, if that would change the reply."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from orchestrator.answering.access import ApiError
from orchestrator.generation.sampler import Sampler
from orchestrator.worker.protocol import Json, Reply
from rl_core.config import Sampling
from rl_core.images.store import image_urls

MAX_CHOICES = 128
# Clients send these fields by habit. At these values they ask for nothing.
NEUTRAL_VALUES: dict[str, Any] = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "min_p": 0,
    "logit_bias": {},
    "logprobs": False,
    "functions": [],
    "min_tokens": 0,
    "ignore_eos": False,
    **dict.fromkeys(("structured_outputs", "guided_choice", "guided_json", "guided_regex", "guided_grammar")),
    "response_format": {"type": "text"},
}

Positive = Annotated[int, Meta(ge=1)]


class _TextPart(Struct, tag_field="type", tag="text"):
    text: str


class _ImageUrl(Struct):
    url: str


class _ImageUrlPart(Struct, tag_field="type", tag="image_url"):
    image_url: _ImageUrl


class _Function(Struct):
    name: str
    arguments: str


class _ToolCall(Struct):
    id: str
    function: _Function
    type: str = "function"


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_TextPart | _ImageUrlPart] | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None


class _ToolSchema(Struct):
    name: str


class _Tool(Struct):
    function: _ToolSchema


class _TemplateSettings(Struct, forbid_unknown_fields=True):
    enable_thinking: bool | None = None


class _StreamOptions(Struct):
    include_usage: bool = False


class ChatCompletionRequest(Struct):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    model: str = ""
    tools: list[Json] = []
    tool_choice: Literal["auto", "none"] = "auto"
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    stop: str | list[str] | None = None
    seed: int | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    chat_template_kwargs: _TemplateSettings = msgspec.field(default_factory=_TemplateSettings)

    @property
    def stops(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop or []) if stop]

    def chat(self) -> list[Json]:
        messages = []
        for message in msgspec.to_builtins(self.messages):
            message = {key: value for key, value in message.items() if value is not None}
            messages.append(message | {"role": "system"} if message["role"] == "developer" else message)
        if not all(url.startswith("data:") for url in image_urls(messages)):
            raise ApiError(400, "An image must be a data URL. This server reads no file, and fetches nothing.")
        return messages

    def sampling(self, sampler: Sampler) -> Sampling:
        """What the request leaves out is as in training, except that a reply may fill the context."""
        stated = {
            "max_tokens": self.max_completion_tokens or self.max_tokens or sampler.max_seq_len,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k,
            "stop": sampler.sampling.stop + self.stops,
            "enable_thinking": self.chat_template_kwargs.enable_thinking,
        }
        return sampler.sampling.model_copy(update={key: value for key, value in stated.items() if value is not None})


def read_request(body: bytes) -> ChatCompletionRequest:
    fields = {key: value for key, value in msgspec.json.decode(body, type=Json).items() if value is not None}
    for name, neutral in NEUTRAL_VALUES.items():
        if fields.get(name, neutral) != neutral:
            raise ApiError(400, f'This server does not support "{name}".')
    request = msgspec.convert(fields, ChatCompletionRequest)
    msgspec.convert(request.tools, list[_Tool])
    if request.stream and request.n > 1:
        raise ApiError(400, "A stream has one choice. Set n = 1.")
    return request


def choose_model(samplers: dict[str, Sampler], name: str) -> Sampler:
    """Without a name, it returns the trained model."""
    if name and name not in samplers:
        raise ApiError(404, f'There is no model "{name}". Choose from: {", ".join(samplers)}.')
    return samplers[name or next(iter(samplers))]


def checked(reply: Reply) -> Reply:
    if reply.error:
        raise ApiError(400 if reply.blame == "model" else 503, reply.error)
    return reply
