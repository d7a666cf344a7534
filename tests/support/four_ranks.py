"""One of the ranks that `trainer/test_full_finetune.py` starts. It trains, saves, resumes and trains again."""

import sys
from pathlib import Path

import torch.distributed as dist

from rl_checks.training import gradient, start_policy
from rl_core import files
from rl_core.config import Lora, Optimizer
from rl_core.model.setup import ModelSetup
from support.batches import random_batch
from trainer import distributed
from trainer.model.sharding import ShardingOptions
from trainer.optimizers.updater import Updater
from trainer.weights import checkpoint
from trainer.weights.writers import ModelWriter

FULL, RATE = Lora(enabled=False), 1e-3
SPREADS = {
    "qwen3_moe": ShardingOptions(),
    "llama": ShardingOptions(copies=2),
    "glm4_moe": ShardingOptions(offload=True),
}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    distributed.join("cpu", str(folder / "meeting"))
    for (kind, spread), base in zip(SPREADS.items(), sys.argv[2:], strict=True):
        for step in (1, 2):
            policy = start_policy(base, lora=FULL, shards=spread)
            assert all(len(distributed.local_shard(each)) < len(each) for each in policy.parameters())
            optimizer = Updater(policy.trained(), Optimizer())
            if step == 2:
                policy.load(earlier := files.partial(folder / f"{kind}-1"))
                checkpoint.restore(earlier, optimizer)
            gradient(policy, random_batch(step), 60)
            norm = optimizer.update(RATE)
            checkpoint.write(folder / f"{kind}-{step}", optimizer, RATE, {})
            finish = ModelWriter(policy, base, ModelSetup(), False).stage(folder / f"{kind}-{step}", served=False)
            if dist.get_rank() == 0:
                finish()
                (folder / f"{kind}.norm").write_text(str(norm))
            dist.barrier()
    dist.destroy_process_group()
