"""Sets the trainer up as its service does. As a program, it is one rank that computes a list of gradients."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from rl_core.config import Lora, Sampling
from support.batches import random_batch
from trainer import losses, ranks
from trainer.checks import enable_fast_paths
from trainer.gradient import accumulate_gradient
from trainer.policy import Policy


def start_policy(model_dir, adapter=None, device="cpu", dtype=torch.float32, recompute=False, lora=None):
    policy = Policy(str(model_dir), lora or Lora(r=4, alpha=8), dtype, torch.device(device), seed=0)
    for name, tensor in (load_file(Path(adapter, "adapter_model.safetensors")) if adapter else {}).items():
        policy.adapter()[name].data.copy_(tensor)
    ranks.shard(policy, dtype, recompute)
    assert enable_fast_paths(policy, dtype) == []
    return policy


def gradient(policy, batch, budget, **sampling):
    policy.zero_grad()
    tokens = accumulate_gradient(policy, batch, losses.grpo, Sampling(**sampling), budget)
    return {name: parameter.grad.full_tensor().cpu() for name, parameter in policy.adapter().items()}, tokens


def batch_named(name):
    batch = random_batch(7)
    if name == "one rollout":  # so that a second rank has nothing to do
        batch.groups = batch.groups[:2]
        del batch.groups[0].rollouts[1:]
    return batch


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    ranks.join("cpu", str(folder / "meeting"))
    for kind, (model_dir, adapter, cases) in json.loads((folder / "cases.json").read_text()).items():
        policy = start_policy(model_dir, adapter)
        for name, budget in cases:
            found, _ = gradient(policy, batch_named(name), budget, temperature=0.7)
            if dist.get_rank() == 0:
                save_file(found, folder / f"{kind}-{name}-{budget}.safetensors")
    dist.destroy_process_group()
