"""Copies a fully trained model in another precision, a file at a time, for `rl export --dtype`."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from rl_core.run import checkpoints
from rl_torch.saving import save_tensors
from trainer.weights.writers import with_dtype

KEPT_IN_FP32 = ("e_score_correction_bias", "A_log")


def main(source: Path, target: Path, dtype: str) -> None:
    checkpoints.copy_weights(source, target)
    for path in checkpoints.tensor_files(source):
        tensors = {
            name: each.to(getattr(torch, dtype))
            if each.is_floating_point() and not name.endswith(KEPT_IN_FP32)
            else each
            for name, each in load_file(path).items()
        }
        save_tensors(tensors, target / path.name)
    config = with_dtype(json.loads((source / "config.json").read_bytes()), dtype)
    (target / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
