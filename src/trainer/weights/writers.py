"""Writes what is trained as a folder that transformers or PEFT, and both engines, can load.

Every rank calls `stage`. It returns what rank 0 has left to do, after which the folder's hidden `partial` is whole.
With `served`, the folder is for inference, and otherwise for the user.
"""

import copy
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import AutoConfig

from rl_core import files
from rl_core.config import Config
from rl_core.run import checkpoints
from rl_torch.saving import save_tensors
from rl_torch.stored import Stored
from trainer.distributed import gather, local, own_rows, shard_count
from trainer.model.loading import own_tensors
from trainer.model.policy import Policy

INDEX = "model.safetensors.index.json"
FILE_BYTES = 2**32  # that a rank holds before it writes them
BESIDE_WEIGHTS = ("*token*", "*processor*.json", "generation_config.json", "vocab.*", "merges.txt", "*.jinja", "*.py")


class AdapterWriter:
    def __init__(self, policy: Policy, config: Config, model_dir: str) -> None:
        self._adapter = policy.trained()
        self._config = copy.deepcopy(policy.lora_config)
        self._config.inference_mode = True
        self._config.base_model_name_or_path = model_dir if Path(config.model).expanduser().is_dir() else config.model
        # Of a multimodal checkpoint such as Qwen3.5, transformers loads the text model without its prefix.
        # vLLM keeps the prefix, and would silently ignore an adapter that lacks it.
        stored = AutoConfig.from_pretrained(model_dir, trust_remote_code=config.trust_remote_code)
        self._served_infix = "language_model." * (stored.model_type != policy.model.config.model_type)

    def stage(self, folder: Path, served: bool) -> Callable[[], None]:
        tensors, prefix = self._gather(), "base_model.model.model."

        def write() -> None:
            self._config.save_pretrained(str(made := files.partial(folder)))
            named = {name.replace(prefix, prefix + self._served_infix * served): each for name, each in tensors.items()}
            save_tensors(named, made / checkpoints.ADAPTER_WEIGHTS)

        return write

    def _gather(self) -> dict[str, Tensor]:
        """A copy on the CPU, made in one exchange and one transfer. Each rank fills in its own rows."""
        shards = self._adapter.values()
        sizes, pieces = [shard.numel() for shard in shards], []
        for shard in shards:
            own = local(shard).flatten()[: None if dist.get_rank() < shard_count(shard) else 0]
            start = own_rows(shard).start * shard.shape[1]
            pieces.append(torch.nn.functional.pad(own, (start, shard.numel() - start - len(own))))
        dist.all_reduce(flat := torch.cat(pieces))
        parts = zip(self._adapter.items(), flat.cpu().split(sizes), strict=True)
        return {name: part.view(shard.shape) for (name, shard), part in parts if dist.get_rank() == 0}


class ModelWriter:
    """The ranks take turns to keep a tensor, and write at once. Tensors have the names that the base gave them."""

    def __init__(self, policy: Policy, model_dir: str) -> None:
        self._policy, self._base, self._stored = policy, Path(model_dir), Stored(model_dir)

    @torch.no_grad()
    def stage(self, folder: Path, served: bool) -> Callable[[], None]:
        (made := files.partial(folder)).mkdir(parents=True, exist_ok=True)
        model, loads = self._policy.model, [0] * dist.get_world_size()
        kept: dict[str, Tensor] = {}
        index: dict[str, str] = {}

        def write_kept() -> None:
            if kept:
                save_tensors(
                    kept, made / (file := f"model-{dist.get_rank():05}-{len(set(index.values())):03}.safetensors")
                )
                index.update(dict.fromkeys(kept, file))
                kept.clear()

        for name, tensor in own_tensors(model).items():
            stays = served and ".experts." in name and not tensor.requires_grad
            is_tied_head = not self._stored.keys(name, model)  # vLLM's CPU build needs a copy of it
            if not stays and (served or not is_tied_head):
                whole = self._whole(tensor, self._policy.dtype if served else torch.float32)
                loads[keeper := loads.index(min(loads))] += whole.nbytes
                if keeper == dist.get_rank():
                    kept |= self._stored.pieces(name, model, whole.cpu()) or {name: whole.cpu()}
                if max(loads) >= FILE_BYTES:
                    write_kept()
                    loads = [0] * len(loads)
        write_kept()
        everyone = {key: file for each in gather(index) for key, file in each.items()}
        return lambda: self._complete(made, everyone, served)

    def _whole(self, tensor: Any, dtype: torch.dtype) -> Tensor:
        if not isinstance(tensor, torch.nn.Parameter):
            return tensor
        count, own = shard_count(tensor), local(tensor)
        padded = torch.zeros(-(-len(tensor) // count), *tensor.shape[1:], dtype=dtype, device=self._policy.device)
        padded[: len(own)] = own
        whole = padded.new_empty(len(padded) * count, *tensor.shape[1:])
        dist.all_gather(list(whole.chunk(count)), padded, tensor.device_mesh.get_group("shard"))  # type: ignore[attr-defined]
        return whole[: len(tensor)]

    def _complete(self, made: Path, index: dict[str, str], served: bool) -> None:
        config = json.loads((self._base / "config.json").read_bytes())
        if not served:
            # What the text model does not use, such as a vision tower, so that whatever loads the base loads this.
            if rest := {key: file.get_tensor(key) for key, file in self._stored.files.items() if key not in index}:
                save_tensors(rest, made / "model-untrained.safetensors")
                index = index | dict.fromkeys(rest, "model-untrained.safetensors")
            for path in {path for pattern in BESIDE_WEIGHTS for path in self._base.glob(pattern) if path.is_file()}:
                shutil.copyfile(path, made / path.name)
            config = with_dtype(config, "float32")
        (made / "config.json").write_text(json.dumps(config, indent=2))
        (made / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": index}, indent=2))


def with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """transformers and vLLM would round the weights to what the base's config says."""
    inner = {"text_config": with_dtype(config["text_config"], dtype)} if "text_config" in config else {}
    return {key: value for key, value in config.items() if key != "torch_dtype"} | inner | {"dtype": dtype}
