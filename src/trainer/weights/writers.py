"""Writes what is trained as a folder that transformers or PEFT, and both engines, can load."""

import copy
import json
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import AutoConfig

from rl_core import files
from rl_core.config import Config
from rl_core.model.preprocessing import save_preprocessing
from rl_core.model.setup import ModelSetup
from rl_core.model.weight_names import with_text_prefix
from rl_core.run import checkpoints
from rl_torch.model_files import ModelFiles
from rl_torch.saving import save_tensors
from trainer.distributed import gather, holds_a_copy, local_rows, local_shard, shard_count
from trainer.model.loading import base_tensors
from trainer.model.policy import Policy
from trainer.model.tuning import LoraTuning

INDEX_FILE = "model.safetensors.index.json"
UNTRAINED_FILE = "model-untrained.safetensors"
FILE_BYTES = 2**32  # that a rank holds before it writes them
BESIDE_WEIGHTS = ("*token*", "*processor*.json", "generation_config.json", "vocab.*", "merges.txt", "*.jinja", "*.py")

Write = Callable[[], None]


class WeightWriter(Protocol):
    """Writes the policy's trained weights, in two parts so that the second can run beside the next step."""

    def stage(self, folder: Path, served: bool) -> Write:
        """Every rank calls this. It returns what rank 0 has left to do to complete the folder's hidden `partial`.

        With `served`, the folder is for inference, and otherwise for the user.
        """


def writer_for(policy: Policy, config: Config, model_dir: str, setup: ModelSetup) -> WeightWriter:
    if isinstance(policy.tuning, LoraTuning):
        return AdapterWriter(policy, policy.tuning.peft_config, config, model_dir, setup)
    return ModelWriter(policy, model_dir, setup, config.trust_remote_code)


class AdapterWriter:
    """Writes a LoRA adapter in PEFT's format."""

    def __init__(self, policy: Policy, peft_config: Any, config: Config, model_dir: str, setup: ModelSetup) -> None:
        self._setup = setup
        self._parameters = policy.trained()
        self._peft_config = copy.deepcopy(peft_config)
        self._peft_config.inference_mode = True
        is_local_model = Path(config.model).expanduser().is_dir()
        self._peft_config.base_model_name_or_path = model_dir if is_local_model else config.model
        base_config = AutoConfig.from_pretrained(model_dir, trust_remote_code=config.trust_remote_code)
        self._is_inside_multimodal = base_config.model_type != policy.model.config.model_type

    def stage(self, folder: Path, served: bool) -> Write:
        tensors = self._gather()
        if served and self._is_inside_multimodal:
            tensors = {with_text_prefix(name): tensor for name, tensor in tensors.items()}

        def write() -> None:
            unfinished = files.partial(folder)
            self._peft_config.save_pretrained(str(unfinished))
            save_tensors(tensors, unfinished / checkpoints.ADAPTER_WEIGHTS)
            if not served:
                self._setup.save(unfinished)

        return write

    def _gather(self) -> dict[str, Tensor]:
        """Copies the adapter to the CPU, in one exchange and one transfer. Each rank adds its rows to zeros."""
        pieces = []
        for parameter in self._parameters.values():
            values = local_shard(parameter).flatten()
            if holds_a_copy(parameter):
                values = values[:0]
            zeros_before = local_rows(parameter).start * parameter.shape[1]
            zeros_after = parameter.numel() - zeros_before - len(values)
            pieces.append(torch.nn.functional.pad(values, (zeros_before, zeros_after)))
        all_values = torch.cat(pieces)
        dist.all_reduce(all_values)

        sizes = [parameter.numel() for parameter in self._parameters.values()]
        parts = zip(self._parameters.items(), all_values.cpu().split(sizes), strict=True)
        return {name: part.view(parameter.shape) for (name, parameter), part in parts}


class _RankFiles:
    """Collects the tensors that this rank is to write, and remembers which file holds each."""

    def __init__(self, folder: Path) -> None:
        self.unwritten: dict[str, Tensor] = {}
        self.index: dict[str, str] = {}
        self._folder = folder
        self._file_count = 0

    def flush(self) -> None:
        if not self.unwritten:
            return
        file_name = f"model-{dist.get_rank():05}-{self._file_count:03}.safetensors"
        save_tensors(self.unwritten, self._folder / file_name)
        self.index.update(dict.fromkeys(self.unwritten, file_name))
        self.unwritten = {}
        self._file_count += 1


class ModelWriter:
    """Writes a whole model, under the names that the base's files use. The ranks share the tensors out between them."""

    def __init__(self, policy: Policy, model_dir: str, setup: ModelSetup, trust_remote_code: bool) -> None:
        self._setup = setup
        self._trust_remote_code = trust_remote_code
        self._policy = policy
        self._base_dir = Path(model_dir)
        self._base = ModelFiles(model_dir)

    @torch.no_grad()
    def stage(self, folder: Path, served: bool) -> Write:
        unfinished = files.partial(folder)
        unfinished.mkdir(parents=True, exist_ok=True)
        model = self._policy.model
        dtype = self._policy.dtype if served else torch.float32

        rank_files = _RankFiles(unfinished)
        bytes_of_rank = [0] * dist.get_world_size()
        for name, sharded in base_tensors(model).items():
            if not self._is_written(name, sharded, served):
                continue
            tensor = self._unshard(sharded, dtype)
            rank = bytes_of_rank.index(min(bytes_of_rank))
            bytes_of_rank[rank] += tensor.nbytes
            if rank == dist.get_rank():
                tensor = tensor.cpu()
                rank_files.unwritten |= self._base.pieces(name, model, tensor) or {name: tensor}
            if max(bytes_of_rank) >= FILE_BYTES:  # all ranks write at the same time
                rank_files.flush()
                bytes_of_rank = [0] * len(bytes_of_rank)
        rank_files.flush()

        index = {}
        for rank_index in gather(rank_files.index):
            index.update(rank_index)
        return lambda: self._complete(unfinished, index, served)

    def _is_written(self, name: str, tensor: Tensor, served: bool) -> bool:
        if served:  # a server keeps its frozen experts. vLLM's CPU build needs a copy even of a tied head
            return tensor.requires_grad or ".experts." not in name
        is_tied_head = not self._base.keys(name, self._policy.model)
        return not is_tied_head

    def _unshard(self, sharded: Any, dtype: torch.dtype) -> Tensor:
        if not isinstance(sharded, torch.nn.Parameter):  # every rank has the whole of a buffer
            return sharded
        shards = shard_count(sharded)
        rows_per_shard = math.ceil(len(sharded) / shards)
        rows = local_shard(sharded)
        padded = torch.zeros(rows_per_shard, *sharded.shape[1:], dtype=dtype, device=self._policy.device)
        padded[: len(rows)] = rows

        gathered = padded.new_empty(rows_per_shard * shards, *sharded.shape[1:])
        group = sharded.device_mesh.get_group("shard")  # type: ignore[attr-defined]
        dist.all_gather(list(gathered.chunk(shards)), padded, group)
        return gathered[: len(sharded)]

    def _complete(self, folder: Path, index: dict[str, str], served: bool) -> None:
        config = json.loads((self._base_dir / "config.json").read_bytes())
        if not served:
            index = index | self._copy_untrained_tensors(folder, index)
            self._copy_files_beside_weights(folder)
            config = with_dtype(config, "float32")
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        (folder / INDEX_FILE).write_text(json.dumps({"metadata": {}, "weight_map": index}, indent=2))

    def _copy_untrained_tensors(self, folder: Path, index: dict[str, str]) -> dict[str, str]:
        """Copies what the text model lacks, such as a vision tower, so that whatever loads the base loads this."""
        untrained = {key: file.get_tensor(key) for key, file in self._base.files.items() if key not in index}
        if untrained:
            save_tensors(untrained, folder / UNTRAINED_FILE)
        return dict.fromkeys(untrained, UNTRAINED_FILE)

    def _copy_files_beside_weights(self, folder: Path) -> None:
        paths = {path for pattern in BESIDE_WEIGHTS for path in self._base_dir.glob(pattern)}
        for path in paths:
            if path.is_file():
                shutil.copyfile(path, folder / path.name)
        if self._setup != ModelSetup():
            save_preprocessing(self._base_dir, self._setup, folder, self._trust_remote_code)
            self._setup.save(folder)


def with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Returns a config.json for weights of this dtype. transformers and vLLM would round them to what it says."""
    changed = {key: value for key, value in config.items() if key != "torch_dtype"}
    changed["dtype"] = dtype
    if "text_config" in config:
        changed["text_config"] = with_dtype(config["text_config"], dtype)
    return changed
