"""These are the bodies of the requests that the embedded engine takes, with the fields that vLLM gives them."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

TokenIds = Annotated[list[Annotated[int, Meta(ge=0)]], Meta(min_length=1)]


class SamplingParams(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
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
    # These are accepted only with the value at which they change nothing.
    min_p: Annotated[float, Meta(ge=0, le=0)] = 0.0
    repetition_penalty: Annotated[float, Meta(ge=1, le=1)] = 1.0
    presence_penalty: Annotated[float, Meta(ge=0, le=0)] = 0.0
    frequency_penalty: Annotated[float, Meta(ge=0, le=0)] = 0.0


class CompletionBody(SamplingParams):
    model: str
    prompt: TokenIds
    return_token_ids: bool = False
    cache_salt: str = ""


class ImagePart(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["image_url"]
    url: Annotated[str, Meta(pattern="^data:")]
    uuid: str = ""  # spares vLLM the hashing


class GenerateBody(msgspec.Struct, forbid_unknown_fields=True):
    model: str
    token_ids: TokenIds  # with one placeholder for each image
    content_parts: list[ImagePart]
    sampling_params: SamplingParams
    cache_salt: str = ""


class DetokenizeBody(msgspec.Struct, forbid_unknown_fields=True):
    model: str
    tokens: list[Annotated[int, Meta(ge=0, lt=2**32)]]


class AdapterBody(msgspec.Struct, forbid_unknown_fields=True):
    lora_name: str
    lora_path: str = ""


class ReloadBody(msgspec.Struct, forbid_unknown_fields=True):
    method: Literal["reload_weights"]
    kwargs: dict[Literal["weights_path"], str]
