"""Gives the checks a device, a scratch folder and random models, and defines what a check returns."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from rl_checks import models
from rl_checks.shapes import SHAPES


class CheckResult(NamedTuple):
    text: str
    passed: bool | None  # None for a measurement, which has no limit


def expect_below(value: float, limit: float) -> CheckResult:
    return CheckResult(f"{value:.1e} (limit {limit:.1e})", passed=value < limit)


class TinyModel(NamedTuple):
    folder: Path
    adapter: Path  # a random one


class Testbed:
    """Knows the device that is checked, and builds each random model once."""

    def __init__(self, device: str, scratch: str) -> None:
        self.device = device
        self.on_gpu = device == "cuda"
        self.has_bf16 = not self.on_gpu or torch.cuda.get_device_capability() >= (8, 0)
        self.dtype_name = "bfloat16" if self.has_bf16 else "float16"  # the 16 bits that a run would take
        self.dtype: torch.dtype = getattr(torch, self.dtype_name)
        self._scratch = scratch
        self._tiny_models: dict[str, TinyModel] = {}
        self._full_size_models: dict[str, Path] = {}

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def tiny_model(self, kind: str) -> TinyModel:
        if kind not in self._tiny_models:
            folder = models.build(kind, self.new_folder())
            adapter = models.random_adapter(folder, self.new_folder(), seed=0)
            self._tiny_models[kind] = TinyModel(folder, adapter)
        return self._tiny_models[kind]

    def full_size_model(self, name: str) -> Path:
        """Returns a folder of random weights in a published model's shape. On a CPU, a tiny model stands in."""
        if name not in self._full_size_models:
            shape = dict(SHAPES[name])
            kind = shape.pop("model_type")
            sizes = shape if self.on_gpu else {}
            with torch.device(self.device):
                self._full_size_models[name] = models.build(kind, self.new_folder(), self.dtype, **sizes)
            torch.cuda.empty_cache()
        return self._full_size_models[name]
