"""Batches and faults for the trainer's tests. As a program, it is one rank that computes a list of gradients."""

import json
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from rl_checks.batches import random_trees
from rl_checks.training import GRPO, gradient, objective, start_policy
from support.batches import random_batch
from support.objectives import SETTINGS, reinforce
from trainer import distributed
from trainer.model.sharding import ShardingOptions
from trainer.oom import OomBackoff


def run_out_of_memory(policy, when, backward=False):
    """Makes the last block fail as an allocator would, in each pass for which `when(positions)` is true."""

    def fail(hidden):
        if when(hidden.shape[1]):
            raise torch.OutOfMemoryError

    def hook(block, inputs):
        if not backward:
            fail(inputs[0])
        elif inputs[0].requires_grad:
            inputs[0].register_hook(fail)

    return policy.blocks[-1].register_forward_pre_hook(hook)


def batch_named(name):
    if name.startswith("short of memory"):
        return random_trees(1)
    if name.startswith("trees"):
        return random_trees(int(name.split()[1]))
    batch = random_batch(7)
    if name == "one rollout":  # so that a second rank has nothing to do
        batch.groups = batch.groups[:2]
        del batch.groups[0].rollouts[1:]
    return batch


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    distributed.join("cpu", str(folder / "meeting"))
    for label, (model_dir, adapter, shard_base, cases) in json.loads((folder / "cases.json").read_text()).items():
        policy = start_policy(model_dir, adapter, shards=ShardingOptions() if shard_base else None)
        for name, budget in cases:
            short = name.startswith("short of memory") and dist.get_rank() == 1
            with run_out_of_memory(policy, lambda positions, short=short: short and positions > 64, "backward" in name):
                loss = objective(reinforce, **SETTINGS[name]) if name in SETTINGS else GRPO
                work = partial(gradient, policy, batch_named(name), loss=loss, temperature=0.7)
                found, tokens = (backoff := OomBackoff(policy, budget, 32, print)).run(work)
            assert (backoff.budget < budget) == name.startswith("short of memory")
            if dist.get_rank() == 0:
                save_file(
                    found, folder / f"{label}-{name}-{budget}.safetensors", {"metrics": json.dumps(tokens.metrics())}
                )
    dist.destroy_process_group()
