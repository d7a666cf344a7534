"""Reads a model's tensors from its folder, by the names that they have in transformers' modules.

Reading a few rows touches only those, so a rank never holds more than its shard.
"""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from rl_core.errors import InputError
from rl_core.model.families import EXPERT_PARTS
from rl_core.model.weight_names import expert_weight_name, names_in_checkpoint
from rl_core.run.checkpoints import tensor_files


class ModelFiles(ExitStack):
    """Keeps a model's safetensors files open. A `name` is a tensor's in the loaded model, and a `key` its in a file."""

    def __init__(self, folder: str | Path) -> None:
        super().__init__()
        self._folder = folder
        self.files: dict[str, Any] = {}  # the open file that holds each key
        for path in tensor_files(Path(folder)):
            file = self.enter_context(safe_open(path, "pt"))
            self.files.update(dict.fromkeys(file.keys(), file))

    def keys(self, name: str, model: Any) -> list[str]:
        """Returns the keys that make up a tensor of the model, in order.

        Stacked experts have many. A head that is stored only as the embeddings has none.
        """
        module_name, _, attribute = name.rpartition(".")
        if module_name.endswith(".experts") and expert_weight_name(module_name, 0, "down_proj") in self.files:
            keys = []
            for expert in range(model.get_submodule(module_name).num_experts):
                keys += [expert_weight_name(module_name, expert, part) for part in EXPERT_PARTS[attribute]]
            return keys

        for key in names_in_checkpoint(name, model.base_model_prefix):
            if key in self.files:
                return [key]
        is_head = model.get_submodule(module_name) is model.get_output_embeddings()
        if is_head and model.config.tie_word_embeddings:
            return []
        raise InputError(
            f"{self._folder} has no tensor {name}. Either it is another model than this run's, or transformers "
            "renames its tensors as it loads them, and then it cannot be sharded or fully fine-tuned."
        )

    def read(self, name: str, model: Any, rows: range | None = None) -> Tensor:
        """Returns a tensor of the model, or these rows of it. Of stacked experts, a row is one expert."""
        keys = self.keys(name, model)
        if not keys:
            return self.read(_name_of_embeddings(model), model, rows)
        wanted = slice(None) if rows is None else slice(rows.start, rows.stop)
        if len(keys) == 1:
            return self._tensor(keys[0])[wanted]

        _, _, attribute = name.rpartition(".")
        parts = len(EXPERT_PARTS[attribute])
        keys_by_expert = [keys[first : first + parts] for first in range(0, len(keys), parts)]
        experts = []
        for expert_keys in keys_by_expert[wanted]:
            experts.append(torch.cat([self._tensor(key) for key in expert_keys]))
        return torch.stack(experts)

    def pieces(self, name: str, model: Any, tensor: Tensor) -> dict[str, Tensor]:
        """Splits a tensor of the model into those that its files would hold, by key. It is the reverse of `read`."""
        keys = self.keys(name, model)
        if len(keys) <= 1:
            return dict.fromkeys(keys, tensor)
        return dict(zip(keys, tensor.flatten(0, 1).chunk(len(keys)), strict=True))

    def _tensor(self, key: str) -> Tensor:
        return self.files[key].get_tensor(key)


def _name_of_embeddings(model: Any) -> str:
    embeddings = model.get_input_embeddings()
    module_name = next(name for name, module in model.named_modules() if module is embeddings)
    return f"{module_name}.weight"
