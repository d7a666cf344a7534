"""Copies a fully trained model in another precision, a file at a time, for `rl export --dtype`."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from rl_core.model.families import KEPT_IN_FP32
from rl_core.run import checkpoints
from rl_torch.saving import save_tensors
from trainer.weights.writers import with_dtype


def main(source: Path, target: Path, dtype: str) -> None:
    checkpoints.copy_weights(source, target)
    for path in checkpoints.tensor_files(source):
        tensors = load_file(path)
        for name, tensor in tensors.items():
            if tensor.is_floating_point() and not name.endswith(KEPT_IN_FP32):
                tensors[name] = tensor.to(getattr(torch, dtype))
        save_tensors(tensors, target / path.name)
    config = json.loads((source / "config.json").read_bytes())
    (target / "config.json").write_text(json.dumps(with_dtype(config, dtype), indent=2))


if __name__ == "__main__":
    source, target, dtype = sys.argv[1:]
    main(Path(source), Path(target), dtype)
