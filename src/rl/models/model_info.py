"""Reads the shape of a model from its files, and refuses a model that Tercet cannot run as the config asks."""

import hashlib
import json
import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from rl.models.hub import MODEL_CONFIG, fetch_folder
from rl.models.safetensors_header import METADATA, read_header
from rl_core.errors import InputError
from rl_core.model import families
from rl_core.model.families import TextConfig
from rl_core.model.setup import ModelSetup
from rl_core.run.checkpoints import tensor_files

TOKENIZER_FILES = ("tokenizer.*", "vocab.*", "tekken.json")
FINGERPRINT_BYTES = 1024  # of each tensor


class TowerShape(NamedTuple):
    """Describes a vision tower, with the layers that join it to the text model."""

    parameters: int = 0
    numbers_per_token: int = 0  # that it holds at once, for each token that it makes
    tile_pixels: int = 0  # along the side of the squares into which SmolVLM cuts an image


@dataclass(frozen=True)
class ModelInfo:
    """Holds what the plan and the launcher need to know of a model."""

    folder: Path
    parameters: int
    layers: int
    hidden_size: int
    heads: int
    multimodal: bool = False
    key_value_heads: int = 1
    head_size: int = 128
    intermediate_size: int = 0  # of the MLP that every token goes through, on average over the blocks
    vocabulary: int = 0
    allows_prefix_tree: bool = True
    experts: int = 0
    routed_size: int = 0  # the intermediate sizes of the experts that one token goes through, together
    experts_per_token: int = 0
    tied: bool = True  # whether the head is the embedding matrix
    model_type: str = ""
    idle_parameters: int = 0  # of the experts that a token does not go through
    recurrent_state_bytes: int = 0  # that each of Qwen3.5's recurrent layers keeps for one sequence
    context_length: int = 0  # 0 if its config states none
    tower: TowerShape = field(default_factory=TowerShape)
    quantized_as: str = ""  # "nf4" or another method, if its files are quantised
    setup: ModelSetup = field(default_factory=ModelSetup)

    @property
    def active_parameters(self) -> int:
        return self.parameters - self.idle_parameters

    @property
    def embedding_parameters(self) -> int:
        """The parameters of the embeddings and the head."""
        matrices = 1 if self.tied else 2
        return matrices * self.vocabulary * self.hidden_size

    @property
    def block_parameters(self) -> int:
        return (self.parameters - self.embedding_parameters) // self.layers

    @property
    def query_size(self) -> int:
        return self.heads * self.head_size

    @property
    def key_size(self) -> int:
        return self.key_value_heads * self.head_size


def billions_in_name(name: str) -> float:
    """Returns the size that a name on the Hub states, as Qwen2.5-1.5B-Instruct does, or 0. It needs no download."""
    _, _, repository = name.rpartition("/")
    stated = re.search(r"(?<![\w.])(\d+(?:\.\d+)?)B(?![a-z])", repository, re.IGNORECASE)
    if not stated or Path(name).expanduser().is_dir():
        return 0.0
    return float(stated[1])


def describe_model(name: str, max_seq_len: int, to_train: bool = True) -> ModelInfo:
    """Describes a model from its config.json alone, so it downloads no weights."""
    folder = fetch_folder(name, with_weights=False)
    if not (folder / MODEL_CONFIG).exists():
        raise _incomplete_folder(name, folder)
    try:
        config = json.loads((folder / MODEL_CONFIG).read_text(encoding="utf-8"))
        text_config = config.get("text_config", config)
        if "model_type" not in config:
            raise ValueError("it has no model_type")
        model = _read_shape(folder, config, text_config)
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f'model "{name}": config.json in {folder} is damaged: {error}') from None

    if to_train and model.quantized_as not in ("", "nf4"):
        raise InputError(
            f'model "{name}" is quantised with {model.quantized_as}. Of quantised models, only those in '
            'bitsandbytes\' NF4 can be trained. Use the original model, if need be with quantization = "nf4".'
        )
    _check_context_length(name, model.context_length, max_seq_len)
    if to_train:
        _check_position_encoding(name, text_config, max_seq_len)
    return model


def fetch_model(name: str, max_seq_len: int, to_train: bool = True, with_code: bool = False) -> ModelInfo:
    """Gets the model's files once, for all services, and checks that they are complete."""
    model = describe_model(name, max_seq_len, to_train)
    folder = fetch_folder(name, with_code=with_code)
    weight_files = tensor_files(folder)
    if not weight_files:
        raise _incomplete_folder(name, folder)
    try:
        stored_parameters = sum(_count_parameters(path) for path in weight_files)
    except SafetensorError as error:
        raise InputError(f'model "{name}": a file in {folder} is damaged: {error}') from None
    if not any(list(folder.glob(pattern)) for pattern in TOKENIZER_FILES):
        raise InputError(f'model "{name}": {folder} has no tokenizer. Save it there: tokenizer.save_pretrained(...)')
    # A model that trains keeps the count that its plan was made with. One that is evaluated may be of any shape.
    is_counted = to_train or model.quantized_as == "nf4"
    parameters = model.parameters if is_counted else max(stored_parameters - model.tower.parameters, 0)
    return replace(model, folder=folder, parameters=parameters)


def fingerprint(folder: Path) -> str:
    """Hashes the start of every tensor, to tell models apart wherever they lie and however their files are split."""
    starts = {}
    for path in tensor_files(folder):
        with path.open("rb") as file:
            header = read_header(file)
            header.pop(METADATA, None)
            data_start = file.tell()
            for name, entry in header.items():
                begin, end = entry["data_offsets"]
                file.seek(data_start + begin)
                first_bytes = file.read(min(end - begin, FINGERPRINT_BYTES))
                starts[name] = f"{name}{entry['shape']}".encode() + first_bytes
    return hashlib.sha256(b"".join(starts[name] for name in sorted(starts))).hexdigest()


def _incomplete_folder(name: str, folder: Path) -> InputError:
    return InputError(f'model "{name}": {folder} must hold config.json and weights in .safetensors files.')


def _check_context_length(name: str, limit: int, max_seq_len: int) -> None:
    if limit and max_seq_len > limit:
        raise InputError(f'max_seq_len = {max_seq_len}, but "{name}" takes {limit} tokens. Set max_seq_len = {limit}.')


def _check_position_encoding(name: str, text_config: TextConfig, max_seq_len: int) -> None:
    threshold = families.longrope_threshold(text_config)
    if threshold and max_seq_len > threshold:
        raise InputError(
            f'"{name}" encodes positions differently once any sequence of a pass exceeds {threshold} tokens, so '
            f"sampler and trainer would disagree. Set max_seq_len = {threshold}."
        )


class _MlpShape(NamedTuple):
    dense_size: int  # the intermediate size that every token goes through, on average over the blocks
    sparse_layers: int = 0  # the blocks that have experts
    expert_size: int = 0  # the intermediate size of one expert


def _read_shape(folder: Path, config: dict[str, Any], text_config: TextConfig) -> ModelInfo:
    layers = _size(text_config, "num_hidden_layers", "n_layer", default=32)
    hidden_size = _size(text_config, "hidden_size", "n_embd", default=4096)
    heads = _size(text_config, "num_attention_heads", "n_head", default=1)
    key_value_heads = _size(text_config, "num_key_value_heads", default=heads)
    head_size = _size(text_config, "head_dim", default=hidden_size // heads)
    vocabulary = _size(text_config, "vocab_size", default=2**18)
    experts = _size(text_config, *families.EXPERT_COUNT_KEYS, default=0)
    experts_per_token = _size(text_config, "num_experts_per_tok", default=0)
    tied = bool(text_config.get("tie_word_embeddings", config.get("tie_word_embeddings", True)))
    mlp = _read_mlp_shape(text_config, layers, hidden_size, experts)

    # Each of these counts parameters. An MLP has three matrices.
    attention = 2 * hidden_size * (heads + key_value_heads) * head_size
    dense_mlp = 3 * hidden_size * mlp.dense_size
    expert = 3 * hidden_size * mlp.expert_size
    router = hidden_size * experts
    embeddings = vocabulary * hidden_size
    head = 0 if tied else embeddings
    parameters = layers * (attention + dense_mlp) + mlp.sparse_layers * (experts * expert + router) + embeddings + head

    return ModelInfo(
        folder=folder,
        parameters=parameters,
        layers=layers,
        hidden_size=hidden_size,
        heads=heads,
        multimodal="vision_config" in config,
        key_value_heads=key_value_heads,
        head_size=head_size,
        intermediate_size=mlp.dense_size,
        vocabulary=vocabulary,
        allows_prefix_tree=families.allows_prefix_tree(text_config),
        experts=experts,
        routed_size=experts_per_token * mlp.expert_size,
        experts_per_token=experts_per_token,
        tied=tied,
        model_type=config["model_type"],
        idle_parameters=mlp.sparse_layers * (experts - experts_per_token) * expert,
        recurrent_state_bytes=families.recurrent_state_bytes(text_config),
        context_length=_size(text_config, "max_position_embeddings", "n_positions", default=0),
        tower=_read_tower_shape(config["vision_config"], hidden_size) if config.get("vision_config") else TowerShape(),
        quantized_as=_quantization_method(config.get("quantization_config") or {}),
    )


def _quantization_method(settings: dict[str, Any]) -> str:
    if settings.get("load_in_4bit") and settings.get("bnb_4bit_quant_type") == "nf4":
        return "nf4"
    return settings.get("quant_method", "an unknown method") if settings else ""


def _read_tower_shape(config: dict[str, Any], text_hidden_size: int) -> TowerShape:
    """Where config.json leaves a size out, it is taken from SigLIP, on which most towers build."""
    layers = _size(config, "depth", "num_hidden_layers", default=12)
    width = _size(config, "embed_dim", "hidden_size", default=1152)
    mlp_size = _size(config, "intermediate_size", default=4 * width)
    mlp_matrices = 3 if config.get("hidden_act") == "silu" else 2
    patches_per_token = _size(config, "spatial_merge_size", default=4) ** 2
    merged = patches_per_token * width
    mergers = 1 + len(config.get("deepstack_visual_indexes") or ())
    merger = merged * (text_hidden_size + (merged if "depth" in config else 0))  # Qwen's has two matrices
    parameters = layers * width * (4 * width + mlp_matrices * mlp_size) + mergers * merger
    return TowerShape(
        parameters, patches_per_token * (4 * width + 2 * mlp_size), _size(config, "image_size", default=0)
    )


def _read_mlp_shape(text_config: TextConfig, layers: int, hidden_size: int, experts: int) -> _MlpShape:
    # With this default, three matrices have as many weights as GPT-2's two of 4 * hidden_size.
    intermediate_size = _size(text_config, "intermediate_size", "n_inner", default=8 * hidden_size // 3)
    if experts <= 1:
        return _MlpShape(intermediate_size)

    dense_layers = text_config.get("mlp_only_layers") or ()
    first_sparse_layer = _size(text_config, "first_k_dense_replace", default=0)
    sparse_step = _size(text_config, "decoder_sparse_step", default=1)
    sparse_layers = 0
    for layer in range(first_sparse_layer, layers):
        if layer not in dense_layers and (layer + 1) % sparse_step == 0:
            sparse_layers += 1

    expert_size = _size(text_config, "moe_intermediate_size", default=intermediate_size)
    shared_experts = _size(text_config, "n_shared_experts", default=0)
    shared_size = _size(text_config, "shared_expert_intermediate_size", default=shared_experts * expert_size)
    all_dense_sizes = (layers - sparse_layers) * intermediate_size + sparse_layers * shared_size
    return _MlpShape(all_dense_sizes // layers, sparse_layers, expert_size)


def _size(text_config: TextConfig, *keys: str, default: int) -> int:
    """Returns the value of the first of the keys that is set. Families name the same size differently."""
    for key in keys:
        if text_config.get(key):
            return int(text_config[key])
    return default


def _count_parameters(path: Path) -> int:
    with safe_open(path, "numpy") as file:
        return sum(math.prod(file.get_slice(key).get_shape()) for key in file.keys())  # noqa: SIM118
