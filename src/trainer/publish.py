"""Writes the adapter as a PEFT folder. A folder appears whole, or not at all."""

import copy
import hashlib
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save
from transformers import AutoConfig

from rl_core.messages import Weights
from rl_core.service import Launch
from trainer.policy import Policy


class Publisher:
    """Every rank must call each method, since the shards are gathered. Rank 0 writes."""

    def __init__(self, policy: Policy, base_model: str, launch: Launch) -> None:
        self._adapter = policy.adapter()
        self._folder = launch.folder
        self._salt = launch.socket_dir.encode()  # two runs with one seed may share a server
        self._config = copy.deepcopy(policy.lora_config)
        self._config.inference_mode = True
        self._config.base_model_name_or_path = launch.model_dir if Path(base_model).is_dir() else base_model
        # Of a multimodal checkpoint such as Qwen3.5, transformers loads the text model without its prefix.
        # vLLM keeps the prefix, and would silently ignore an adapter that lacks it.
        stored = AutoConfig.from_pretrained(launch.model_dir)
        self._served_prefix = (
            "model.language_model." if stored.model_type != policy.model.config.model_type else "model."
        )

    def publish(self, version: int, label: str = "policy") -> Weights:
        data = self._serialise(self._served_prefix)
        name = f"{label}-{version}-{hashlib.sha256(self._salt + data).hexdigest()[:12]}"
        self._write(self._folder.weights / name, data)
        return Weights(name, version)

    def save_final(self) -> None:
        self._write(self._folder.final, self._serialise("model."))

    @torch.no_grad()
    def _serialise(self, prefix: str) -> bytes:
        tensors = {
            name.replace("base_model.model.model.", "base_model.model." + prefix, 1): shard.full_tensor().cpu()  # type: ignore[attr-defined]
            for name, shard in self._adapter.items()
        }
        return save(tensors, {"format": "pt"}) if dist.get_rank() == 0 else b""

    def _write(self, folder: Path, data: bytes) -> None:
        if dist.get_rank() == 0:
            partial = folder.with_name(f".{folder.name}.partial")
            self._config.save_pretrained(str(partial))
            (partial / "adapter_model.safetensors").write_bytes(data)
            partial.rename(folder)
