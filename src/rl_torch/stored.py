"""A model's tensors as its folder holds them, under the names that they have in transformers' modules.

Reading a few rows touches only those, so a rank never holds more than its shard.
"""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from rl_core.errors import InputError
from rl_core.run.checkpoints import tensor_files

# transformers stacks the experts, and joins two of their matrices. Folders, and vLLM, have a tensor for each.
EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class Stored(ExitStack):
    def __init__(self, folder: str | Path) -> None:
        super().__init__()
        self._folder = folder
        opened = [self.enter_context(safe_open(path, "pt")) for path in tensor_files(Path(folder))]
        self.files: dict[str, Any] = {key: file for file in opened for key in file.keys()}  # noqa: SIM118

    def keys(self, name: str, model: Any) -> list[str]:
        """Those that make up a tensor of the model, in order. None for a head that is stored as the embeddings."""
        owner, _, last = name.rpartition(".")
        if owner.endswith(".experts") and f"{owner}.0.down_proj.weight" in self.files:
            experts = range(model.get_submodule(owner).num_experts)
            return [f"{owner}.{expert}.{part}.weight" for expert in experts for part in EXPERT_PARTS[last]]
        inner = name.removeprefix(f"{model.base_model_prefix}.")
        if found := [key for key in (name, f"model.language_model.{inner}", inner) if key in self.files]:
            return found[:1]
        if model.get_submodule(owner) is model.get_output_embeddings() and model.config.tie_word_embeddings:
            return []
        raise InputError(
            f"{self._folder} has no tensor {name}. Either it is another model than this run's, or transformers "
            "renames its tensors as it loads them, and then it cannot be sharded or fully fine-tuned."
        )

    def read(self, name: str, model: Any, rows: range | None = None) -> Tensor:
        wanted = slice(None) if rows is None else slice(rows.start, rows.stop)
        if not (keys := self.keys(name, model)):
            embeddings = next(each for each, layer in model.named_modules() if layer is model.get_input_embeddings())
            return self.read(f"{embeddings}.weight", model, rows)
        if len(keys) == 1:
            return self.files[keys[0]].get_tensor(keys[0])[wanted]
        size = len(EXPERT_PARTS[name.rpartition(".")[2]])
        experts = [keys[at : at + size] for at in range(0, len(keys), size)]
        stack = [torch.cat([self.files[key].get_tensor(key) for key in parts]) for parts in experts[wanted]]
        return torch.stack(stack)

    def pieces(self, name: str, model: Any, tensor: Tensor) -> dict[str, Tensor]:
        """The reverse of `read`."""
        keys = self.keys(name, model)
        parts = tensor.flatten(0, 1).chunk(len(keys)) if len(keys) > 1 else [tensor] * len(keys)
        return dict(zip(keys, parts, strict=True))
