"""The trainer's loop, the same on every rank.

It waits only for the next batch. The orchestrator sends one when enough groups have finished.
"""

import math
import time
from itertools import count

import torch
import torch.distributed as dist

from rl_core.config import Config
from rl_core.errors import RunError
from rl_core.events import Reporter
from rl_core.messages import Batch, Finish, ProbeSamples, Ready, StepDone
from rl_core.service import Launch, run_service
from trainer import losses, ranks
from trainer.checks import Probe, enable_fast_paths
from trainer.gradient import accumulate_gradient
from trainer.optimizer import AdamW, learning_rate_at
from trainer.policy import Policy
from trainer.publish import Publisher

MAX_NON_FINITE_STEPS = 3  # in a row


def main(config: Config, launch: Launch, reporter: Reporter) -> None:
    loss = losses.bind(losses.grpo, config.loss.args)
    device = ranks.join(launch.trainer_device, f"{launch.socket_dir}/ranks")
    leader = dist.get_rank() == 0
    reporter = reporter if leader else reporter.silenced()
    link = ranks.Link(launch.address("trainer"))
    policy, publisher = start(config, launch, device, link, reporter)
    optimizer = AdamW(policy.adapter().values(), config.optimizer)
    budget = config.trainer.token_budget(device.type)
    last_finite = 0

    for step in count(1):
        reporter.status(f"waiting for batch {step}")
        asked = time.monotonic()
        if isinstance(batch := link.receive(Batch | Finish), Finish):
            break
        began = time.monotonic()

        tokens = accumulate_gradient(policy, batch, loss, config.sampling, budget, reporter.status)
        learning_rate = learning_rate_at(step, config.learning_rate, config.max_steps, config.optimizer)
        grad_norm = optimizer.update(learning_rate)
        if math.isfinite(grad_norm):
            last_finite = step
        elif step - last_finite < MAX_NON_FINITE_STEPS:
            reporter.warn(f"step {step}: the gradient is not finite, so the weights stay as they were.")
        else:
            raise RunError(f"the gradient was not finite {MAX_NON_FINITE_STEPS} steps in a row. Lower learning_rate.")

        weights = publisher.publish(step)
        if leader:
            tokens.save(launch.folder.tokens)
        times = {"time/train": time.monotonic() - began, "time/trainer_waited": began - asked}
        link.send(
            StepDone(weights, tokens.metrics() | times | {"grad_norm": grad_norm, "learning_rate": learning_rate})
        )

    if not launch.dry_run:
        publisher.save_final()
    link.send(Finish())
    link.close()
    dist.destroy_process_group()


def start(
    config: Config, launch: Launch, device: torch.device, link: ranks.Link, reporter: Reporter
) -> tuple[Policy, Publisher]:
    """Loads the model, publishes version 0, and plays the trainer's part in the proof of the weight path."""
    reporter.status("loading the model")
    dtype = getattr(torch, launch.dtype)
    policy = Policy(launch.model_dir, config.lora, dtype, device, config.seed)
    ranks.shard(policy, dtype, recompute=device.type == "cuda")
    for warning in enable_fast_paths(policy, dtype):
        reporter.warn(warning)
    size = sum(parameter.numel() for parameter in policy.adapter().values())
    layout = (
        "packed sequences" if policy.packed else "a padded row for each sequence, since this model cannot be packed"
    )
    reporter.stage(f"trainer ready: {size:,} adapter parameters, {layout}")

    publisher, probe = Publisher(policy, config.model, launch), Probe(policy)
    with probe.applied():
        probe_weights = publisher.publish(0, "probe")
    link.send(Ready(publisher.publish(0), probe_weights))
    reporter.status("waiting for the server's samples of the probe adapter")
    link.send(probe.score(link.receive(ProbeSamples)))
    policy.enable_dropout()
    return policy, publisher


if __name__ == "__main__":
    run_service("trainer", main)
