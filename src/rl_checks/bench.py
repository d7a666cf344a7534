"""Where the checks run: a device, a scratch folder, and the random models that were built in it."""

import tempfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rl_checks import models
from rl_checks.shapes import SHAPES


class Result(NamedTuple):
    text: str
    passed: bool | None  # None for a measurement, which has no limit


def under(value: float, limit: float) -> Result:
    return Result(f"{value:.1e} (limit {limit:.1e})", value < limit)


class Bench:
    def __init__(self, device: str, scratch: str) -> None:
        self.device, self.on_gpu, self._scratch = device, device == "cuda", scratch
        has_bf16 = not self.on_gpu or torch.cuda.get_device_capability() >= (8, 0)
        self.dtype_name = "bfloat16" if has_bf16 else "float16"  # the 16 bits that a run would take
        self.dtype: torch.dtype = getattr(torch, self.dtype_name)
        self.tiny, self.full_size = cache(self._tiny), cache(self._full_size)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def _tiny(self, kind: str) -> tuple[Path, Path]:
        """A tiny model, and a random adapter for it."""
        model = models.build(kind, self.new_folder())
        return model, models.random_adapter(model, self.new_folder(), seed=0)

    def _full_size(self, name: str) -> Path:
        """Random weights in a published model's shape. On a CPU, a tiny model stands in."""
        shape: dict[str, Any] = dict(SHAPES[name])
        kind = shape.pop("model_type")
        with torch.device(self.device):
            folder = models.build(kind, self.new_folder(), self.dtype, **(shape if self.on_gpu else {}))
        torch.cuda.empty_cache()
        return folder
