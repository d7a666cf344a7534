"""The trainer's loop, the same on every rank.

It waits only for the next batch. The orchestrator sends one when enough groups have finished.
"""

import math
import signal
import time
from functools import partial
from typing import Final

import torch
import torch.distributed as dist

from rl_core.config import Config, Sampling
from rl_core.errors import RunError
from rl_core.events import Reporter
from rl_core.launch import Launch
from rl_core.messages import Batch, Finish, ProbeSamples, Ready, Validation
from rl_core.service import run_service
from rl_torch.cores import Cores
from rl_torch.precision import fast_cpu_products
from trainer import distributed
from trainer.batching.flops import matmul_rate
from trainer.gradient import accumulate_gradient
from trainer.losses.reload import LossReloader
from trainer.memory_warmup import try_the_worst
from trainer.model.fast_paths import enable_fast_paths
from trainer.model.policy import Policy
from trainer.model.sharding import ShardingOptions
from trainer.oom import peak_bytes
from trainer.optimizer import AdamW, learning_rate_at
from trainer.sft import Supervised
from trainer.weights import checkpoint
from trainer.weights.probe import Probe
from trainer.weights.publish import Publisher

MAX_NON_FINITE_STEPS = 3  # in a row
LAYOUTS = {
    "tree": "shared prefixes computed once",
    "flat": "packed sequences that share nothing",
    "padded": "a padded row for each sequence, which is slower: this model cannot take a prefix tree",
}


def main(config: Config, launch: Launch, reporter: Reporter) -> None:
    with fast_cpu_products(launch.trainer_device, getattr(torch, launch.dtype)):
        train(config, launch, reporter)


def train(config: Config, launch: Launch, reporter: Reporter) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # a scheduler sends it to every process, and we must live to save
    device = distributed.join(launch.trainer_device, str(launch.rendezvous_file), launch.first_rank, launch.world_size)
    reporter = reporter if dist.get_rank() == 0 else reporter.silenced()
    loss = Supervised() if config.is_sft else LossReloader(config, launch, reporter)
    sampling = Sampling() if config.is_sft else config.sampling
    link = distributed.OrchestratorLink(launch.address("trainer"), launch.attempt)
    cores = Cores(launch.socket_dir, "trainer", launch.sizes.shared_cores // dist.get_world_size())
    with cores.working():
        policy = load(config, launch, device, reporter)
        cores.follow(policy.blocks)
        peak_rate = matmul_rate(device, policy.dtype) * (1 if device.type == "cuda" else cores.most)
        publisher = Publisher(policy, config, launch)
        if isinstance(loss, Supervised):
            reporter.status("waiting for the data")
            loss.held_out = link.receive(Validation).groups
            if loss.held_out and not launch.step:
                before = loss.validate(policy, launch.sizes.micro_batch_tokens)
                reporter.stage(f"validation loss before training: {before:.4f}")
        else:
            prove(policy, publisher, link, launch.step, loss.objective.declared.advantage, reporter)
        policy.set_dropout(True)
        budget = try_the_worst(policy, loss.objective, config, launch.sizes.micro_batch_tokens, reporter)
    optimizer = AdamW(policy.trained().values(), config.optimizer)
    if launch.step:
        checkpoint.restore(launch.folder.checkpoint(launch.step), policy, optimizer)
    step = saved = last_finite = launch.step

    def save() -> int:
        reporter.status(f"saving step {step}")
        checkpoint.write(launch.folder.checkpoint(step), policy, optimizer)
        publisher.complete_checkpoint(step)
        return step

    while True:
        reporter.status(f"waiting for batch {step + 1} from the orchestrator")
        asked = time.monotonic()
        if isinstance(batch := link.receive(Batch | Finish, publisher.check), Finish):
            break
        step = batch.step
        checkpoint.seed_step(config.seed, step)
        with cores.working():
            began = time.monotonic()
            gradient = partial(accumulate_gradient, policy, batch, loss.for_step(step), sampling)
            learning_rate = learning_rate_at(step, config.learning_rate, config.max_steps, config.optimizer)
            tokens, norms, updating = None, [], 0.0
            for _ in range(config.optimizer.updates_per_step):
                tokens = budget.run(partial(gradient, progress=reporter.status, earlier=tokens))
                computed = time.monotonic()
                norms.append(optimizer.update(learning_rate))
                updating += time.monotonic() - computed
            assert tokens
            grad_norm = sum(norms) / len(norms)
            if grad_norm == 0 and tokens.per_token["advantages"].any():
                reporter.warn(f"step {step}: some advantages are not 0, but the loss gives no gradient.", "no gradient")
            if math.isfinite(grad_norm):
                last_finite = step
            elif step - last_finite < MAX_NON_FINITE_STEPS:
                reporter.warn(f"step {step}: the gradient is not finite, so the weights stay as they were.")
            else:
                raise RunError(
                    f"the gradient was not finite {MAX_NON_FINITE_STEPS} steps in a row. Lower learning_rate."
                )

            seconds = time.monotonic() - began
            metrics = {
                "grad_norm": grad_norm,
                "updates/non_finite": sum(not math.isfinite(norm) for norm in norms),
                "learning_rate": learning_rate,
                "time/trainer_waited": began - asked,
                "time/train": seconds,
                "time/gradient": seconds - updating,
                "time/optimizer": updating,
                "speed/trained": tokens.trained / seconds,
                "speed/mfu": tokens.flops / seconds / peak_rate / dist.get_world_size(),
                "memory/trainer": distributed.max_over_ranks(peak_bytes(device)) / 2**30,
            }
            if isinstance(loss, Supervised) and batch.validate:
                reporter.status(f"validating step {step}")
                metrics["val/loss"] = loss.validate(policy, budget.tokens)
            publisher.publish_step(tokens, metrics)
        if batch.checkpoint:
            saved = save()

    if saved < step:
        save()
    publisher.finish()
    link.close()
    dist.destroy_process_group()


def load(config: Config, launch: Launch, device: torch.device, reporter: Reporter) -> Policy:
    reporter.status("loading the model")
    dtype, sizes = getattr(torch, launch.dtype), launch.sizes
    shards = ShardingOptions(config.trainer.copies, config.trainer.cpu_offload) if sizes.shard_base else None
    frozen: Final = "experts" if launch.frozen_experts else "routers"
    policy = Policy(launch.model_dir, config.lora, dtype, device, config.seed, shards, config.trust_remote_code, frozen)
    if start := launch.folder.checkpoint(launch.step) if launch.step else launch.start_from:
        policy.load(start)
    policy.share_prefixes = config.trainer.share_prefixes
    policy.recompute(sizes.recomputed_blocks)
    reporter.status("checking the fast paths" + " and compiling" * (device.type == "cuda"))
    for warning in enable_fast_paths(policy):
        reporter.warn(warning)
    size = sum(parameter.numel() for parameter in policy.trained().values())
    reporter.stage(
        f"trainer ready: {size:,} {'trained' if policy.whole else 'adapter'} parameters, {LAYOUTS[policy.layout]}"
    )
    return policy


def prove(
    policy: Policy,
    publisher: Publisher,
    link: distributed.OrchestratorLink,
    version: int,
    advantage: str,
    reporter: Reporter,
) -> None:
    """Publishes the first version, and plays the trainer's part in the proof of the weight path."""
    probe = Probe(policy)
    with probe.applied():
        probe_weights = publisher.publish(version, "probe")
    link.send(Ready(publisher.publish(version), probe_weights, advantage))
    reporter.status("waiting for the server's samples of the probe")
    link.send(probe.score(link.receive(ProbeSamples)))


if __name__ == "__main__":
    run_service("trainer", main)
