"""Gets the model's files once, for all services, and reads what placement needs from them."""

import hashlib
import json
import math
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils import disable_progress_bars
from safetensors import SafetensorError, safe_open

from rl_core.errors import InputError
from rl_core.run.checkpoints import tensor_files

FILES = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"]
OTHER_FORMATS = ["*/*", "consolidated*"]
EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
TRAINABLE_MIXTURES = ("qwen3_moe", "glm4_moe")


@dataclass(frozen=True)
class ModelInfo:
    folder: Path
    parameters: int
    layers: int
    hidden_size: int
    heads: int
    multimodal: bool = False
    key_value_heads: int = 1
    head_size: int = 128
    intermediate_size: int = 0
    vocabulary: int = 0
    takes_trees: bool = True
    experts: int = 0
    routed_size: int = 0  # the inner sizes of the experts that one token goes through, together
    experts_a_token: int = 0
    tied: bool = True
    model_type: str = ""
    idle_parameters: int = 0  # of the experts that a token does not go through
    recurrent_state_bytes: int = 0  # that each of Qwen3.5's recurrent layers keeps for one sequence

    @property
    def active_parameters(self) -> int:
        return self.parameters - self.idle_parameters


def billions_in_name(name: str) -> float:
    """The size that a Hub name states, as in Qwen2.5-1.5B-Instruct, known before any download. 0 if none."""
    stated = re.search(r"(?<![\w.])(\d+(?:\.\d+)?)B(?![a-z])", name.rpartition("/")[2], re.IGNORECASE)
    return float(stated[1]) if stated and not Path(name).expanduser().is_dir() else 0.0


def describe_model(name: str, max_seq_len: int, to_train: bool = True) -> ModelInfo:
    """From config.json alone, so no weights are downloaded."""
    folder = fetch_folder(name, with_weights=False)
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise InputError(f'model "{name}" is an adapter. Name its base model, and this as start_from.')
    if (folder / "run.json").exists():
        raise InputError(f'model "{name}" is a run. Name its base model, and this as start_from.')
    if not (folder / "config.json").exists():
        raise InputError(f'model "{name}": {folder} must hold config.json and weights in .safetensors files.')
    try:
        stored = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        text = stored.get("text_config", stored)
        if "model_type" not in stored:
            raise ValueError("it has no model_type")
        model = _shape(folder, stored, text)
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f'model "{name}": config.json in {folder} is damaged: {error}') from None
    if to_train and model.experts > 1 and stored["model_type"] not in TRAINABLE_MIXTURES:
        raise InputError(
            f'model "{name}" is a mixture of experts of type {stored["model_type"]}. '
            f"Only these types can be trained: {', '.join(TRAINABLE_MIXTURES)}."
        )
    if to_train and "quantization_config" in stored:
        raise InputError(f'model "{name}" is quantised. Use the unquantised model.')
    if max_seq_len > (limit := text.get("max_position_embeddings") or text.get("n_positions") or math.inf):
        raise InputError(f'max_seq_len = {max_seq_len}, but "{name}" takes {limit} tokens. Set max_seq_len = {limit}.')
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    short = rope.get("original_max_position_embeddings") or text.get("original_max_position_embeddings") or math.inf
    if to_train and rope.get("rope_type", rope.get("type")) in ("longrope", "su") and max_seq_len > short:
        raise InputError(
            f'"{name}" encodes positions differently once any sequence of a pass exceeds {short} tokens, so sampler '
            f"and trainer would disagree. Set max_seq_len = {short}."
        )
    return model


def fetch_model(name: str, max_seq_len: int, to_train: bool = True, with_code: bool = False) -> ModelInfo:
    model, folder = describe_model(name, max_seq_len, to_train), fetch_folder(name, with_code=with_code)
    if not (weights := tensor_files(folder)):
        raise InputError(f'model "{name}": {folder} must hold config.json and weights in .safetensors files.')
    try:
        parameters = sum(map(_count_parameters, weights))
    except SafetensorError as error:
        raise InputError(f'model "{name}": a file in {folder} is damaged: {error}') from None
    if not [path for pattern in ("tokenizer.*", "vocab.*", "tekken.json") for path in folder.glob(pattern)]:
        raise InputError(f'model "{name}": {folder} has no tokenizer. Save it there: tokenizer.save_pretrained(...)')
    # A model that trains keeps the count that its plan was made with. One that is evaluated may be of any shape.
    return replace(model, folder=folder, parameters=model.parameters if to_train else parameters)


def fingerprint(folder: Path) -> str:
    """Tells models apart by the start of every tensor, wherever they lie and however they are split into files."""
    starts = {}
    for path in tensor_files(folder):
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            for name, entry in json.loads(file.read(size)).items():
                if name != "__metadata__":
                    begin, end = entry["data_offsets"]
                    file.seek(8 + size + begin)
                    starts[name] = f"{name}{entry['shape']}".encode() + file.read(min(end - begin, 1024))
    return hashlib.sha256(b"".join(starts[name] for name in sorted(starts))).hexdigest()


def fetch_folder(name: str, with_weights: bool = True, with_code: bool = False) -> Path:
    if (path := Path(name).expanduser()).is_dir():
        return path.resolve()
    if name.startswith((".", "/", "~")):
        raise InputError(f'model "{name}": there is no such folder.')
    try:
        if not sys.stderr.isatty() or try_to_load_from_cache(name, "config.json"):
            disable_progress_bars()
        try:
            folder = Path(hf_hub_download(name, "config.json")).parent
        except EntryNotFoundError:
            folder = Path(hf_hub_download(name, "adapter_config.json")).parent
        if with_weights:  # of the same commit, which is the folder's name
            wanted = FILES + ["*.py"] * with_code
            snapshot_download(name, revision=folder.name, allow_patterns=wanted, ignore_patterns=OTHER_FORMATS)
        return folder
    except (OSError, ValueError, EntryNotFoundError) as error:
        raise InputError(
            f'model "{name}" is no folder, and the Hugging Face Hub did not provide it. Check the name and the '
            f"connection; a gated model needs HF_TOKEN.\n{type(error).__name__}: {error}"
        ) from None


def local_folder(name: str) -> Path | None:
    """The folder of a model whose weights are on this machine already."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        with suppress(ValueError):  # it is no name on the Hub
            cached = try_to_load_from_cache(name, "config.json")
            folder = Path(cached).parent if isinstance(cached, str) else folder
    return folder if tensor_files(folder) else None


def _shape(folder: Path, stored: dict[str, Any], text: dict[str, Any]) -> ModelInfo:
    def first(*keys: str, default: int) -> int:
        return int(next((text[key] for key in keys if text.get(key)), default))

    layers = first("num_hidden_layers", "n_layer", default=32)
    hidden, heads = first("hidden_size", "n_embd", default=4096), first("num_attention_heads", "n_head", default=1)
    shared, head_size = first("num_key_value_heads", default=heads), first("head_dim", default=hidden // heads)
    inner = first("intermediate_size", "n_inner", default=8 * hidden // 3)  # as many weights as two layers of 4 x
    vocabulary = first("vocab_size", default=2**18)
    tied = text.get("tie_word_embeddings", stored.get("tie_word_embeddings", True))
    experts, active, sparse, size = first(*EXPERT_KEYS, default=0), first("num_experts_per_tok", default=0), 0, 0
    beside = inner  # the inner size of a block's plain MLP, on average
    if experts > 1:
        dense, step = text.get("mlp_only_layers") or (), first("decoder_sparse_step", default=1)
        sparse = sum(
            at not in dense and not (at + 1) % step for at in range(first("first_k_dense_replace", default=0), layers)
        )
        size = first("moe_intermediate_size", default=inner)
        beside = ((layers - sparse) * inner + sparse * size * first("n_shared_experts", default=0)) // layers
    block = hidden * (2 * (heads + shared) * head_size + 3 * beside)
    parameters = layers * block + sparse * experts * hidden * (3 * size + 1) + (1 if tied else 2) * vocabulary * hidden
    plain = set(text.get("layer_types") or ()) <= {"full_attention", "sliding_attention"}
    trees = plain and not text.get("attn_logit_softcapping")
    multimodal = "vision_config" in stored
    sizes = shared, head_size, beside, vocabulary, trees, experts, active * size, active
    return replace(
        ModelInfo(folder, parameters, layers, hidden, heads, multimodal, *sizes, tied=bool(tied)),
        model_type=stored["model_type"],
        idle_parameters=sparse * (experts - active) * 3 * hidden * size,
        recurrent_state_bytes=_recurrent_state_bytes(text),
    )


def _recurrent_state_bytes(text: dict[str, Any]) -> int:
    """A matrix for each head, and the last inputs of a convolution, counted in fp32."""
    key_size, value_size = text.get("linear_key_head_dim", 0), text.get("linear_value_head_dim", 0)
    keys, values = text.get("linear_num_key_heads", 0) * key_size, text.get("linear_num_value_heads", 0) * value_size
    return 4 * (values * key_size + (2 * keys + values) * text.get("linear_conv_kernel_dim", 4))


def _count_parameters(path: Path) -> int:
    with safe_open(path, "numpy") as file:
        return sum(math.prod(file.get_slice(key).get_shape()) for key in file.keys())  # noqa: SIM118
