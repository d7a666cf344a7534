"""One of the two ranks that `trainer/algorithms/test_gradients.py` starts."""

import json
import sys
from pathlib import Path

import torch.distributed as dist
from safetensors.torch import save_file

from rl_checks.training import start_policy
from rl_core import files
from support.algorithms import CASES, MUON, train_step, update_with_made_up_gradient, weights_of
from trainer import distributed
from trainer.model.sharding import ShardingOptions
from trainer.optimizers.updater import Updater
from trainer.weights import checkpoint

if __name__ == "__main__":
    folder, model, adapter = map(Path, sys.argv[1:])
    distributed.join("cpu", str(folder / "meeting"))
    results = {}
    for label, shards in (("replicated", None), ("sharded", ShardingOptions())):
        policy = start_policy(model, adapter, shards=shards)
        for case in CASES:
            found, metrics, _ = train_step(policy, case, 40)
            states = distributed.gather({key: value for key, value in metrics.items() if key.startswith("state/")})
            assert states[0] == states[1]
            results[f"{label}-{case}"] = found, metrics

    # Muon makes two updates, and a new optimizer goes on from their checkpoint.
    policy = start_policy(model, adapter)
    updater = Updater(policy.trained(), MUON)
    for step in (1, 2):
        update_with_made_up_gradient(policy, updater, step)
    checkpoint.write(folder / "saved", updater, 0, {})
    dist.barrier()
    results["muon-2"] = weights_of(policy), {}
    updater = Updater(policy.trained(), MUON)
    checkpoint.restore(files.partial(folder / "saved"), updater)
    update_with_made_up_gradient(policy, updater, 3)
    results["muon-3"] = weights_of(policy), {}

    if dist.get_rank() == 0:
        for name, (tensors, metrics) in results.items():
            save_file(tensors, folder / f"{name}.safetensors", {"metrics": json.dumps(metrics)})
    dist.destroy_process_group()
