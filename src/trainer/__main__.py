"""Sets up one rank of the trainer, and then runs `loop.py`."""

import signal
from functools import partial

import torch
import torch.distributed as dist

from rl_core.config import Config
from rl_core.events import Reporter
from rl_core.launch import Launch
from rl_core.messages import DeviceFree
from rl_core.plugins import BUILT_IN, PluginSource
from rl_core.service import run_service
from rl_torch.cores import Cores
from rl_torch.offload import Offloader
from rl_torch.precision import fast_cpu_products
from trainer import distributed
from trainer.batching.flops import matmul_rate
from trainer.learning_rate.auto import AutoRate
from trainer.learning_rate.stated import LearningRate, StatedRate
from trainer.loop import Trainer
from trainer.memory_warmup import warm_up_memory
from trainer.model.fast_paths import enable_fast_paths
from trainer.model.policy import Frozen, Policy
from trainer.model.sharding import ShardingOptions
from trainer.modes import Mode, RlMode, SftMode
from trainer.oom import OomBackoff
from trainer.optimizers.updater import Updater
from trainer.orchestrator_link import OrchestratorLink
from trainer.step_metrics import StepMeter
from trainer.weights import checkpoint
from trainer.weights.publish import Publisher

LAYOUT_DESCRIPTIONS = {
    "tree": "shared prefixes computed once",
    "flat": "packed sequences that share nothing",
    "padded": "a padded row for each sequence, which is slower: this model cannot take a prefix tree",
}


def main(config: Config, launch: Launch, reporter: Reporter) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # a scheduler sends it to every process, and we must live to save
    with fast_cpu_products(launch.trainer_device, getattr(torch, launch.dtype)):
        rendezvous_file = str(launch.rendezvous_file)
        device = distributed.join(launch.trainer_device, rendezvous_file, launch.first_rank, launch.world_size)
        if dist.get_rank() > 0:
            reporter = reporter.silenced()
        set_up(config, launch, device, reporter).run()
        dist.destroy_process_group()


def set_up(config: Config, launch: Launch, device: torch.device, reporter: Reporter) -> Trainer:
    mode: Mode = SftMode(config, launch, reporter) if config.is_sft else RlMode(config, launch, reporter)
    orchestrator = OrchestratorLink(launch.address("trainer"), launch.attempt)
    cores = Cores(launch.socket_dir, "trainer", launch.sizes.shared_cores // dist.get_world_size())

    takes_turns = launch.sizes.takes_turns
    if takes_turns:
        reporter.status("waiting for the inference server to start, and to go to sleep")
        orchestrator.receive(DeviceFree)

    with cores.working():
        policy = load_policy(config, launch, device, reporter)
        cores.follow(policy.blocks)
        peak_flops = matmul_rate(device, policy.dtype)
        if device.type == "cpu":
            peak_flops *= cores.max_threads
        publisher = Publisher(policy, config, launch, mode.has_inference)
        base = Offloader(weight for weight in policy.parameters() if takes_turns and not weight.requires_grad)
        backoff = OomBackoff(policy, launch.sizes.micro_batch_tokens, config.max_seq_len, reporter.warn)
        warm_up = partial(warm_up_memory, policy, mode.objectives, config, mode.max_sampled_tokens, backoff, reporter)
        if device.type == "cuda" and takes_turns:  # after the handshake, inference has the device
            warm_up()
        mode.handshake(policy, publisher, orchestrator, base)
        policy.set_dropout(True)
        if device.type == "cuda" and not takes_turns:
            warm_up()

    optimizer = Updater(policy.trained(), config.optimizer)
    if dist.get_rank() == 0 and config.optimizer.name not in BUILT_IN["optimizer"]:
        launch.folder.save_source(
            "optimizer", launch.step + 1, PluginSource.find("optimizer", config.optimizer.name).read()
        )
    if launch.step:
        checkpoint.restore(launch.folder.checkpoint(launch.step), optimizer)
        loss_states = checkpoint.read_loss_states(launch.folder.checkpoint(launch.step))
        for objective in mode.objectives:
            objective.state = loss_states.get(objective.label, {})
    return Trainer(
        config=config,
        mode=mode,
        policy=policy,
        optimizer=optimizer,
        learning_rate=choose_learning_rate(config, launch, policy, optimizer, backoff),
        backoff=backoff,
        orchestrator=orchestrator,
        publisher=publisher,
        meter=StepMeter(device, peak_flops, reporter),
        cores=cores,
        base=base,
        reporter=reporter,
        step=launch.step,
        saved_step=launch.step,
    )


def choose_learning_rate(
    config: Config, launch: Launch, policy: Policy, optimizer: Updater, backoff: OomBackoff
) -> LearningRate:
    if config.learning_rate != "auto":
        return StatedRate([config.learning_rate], config.max_steps, config.optimizer)
    if config.optimizer.replayed_rates:
        return StatedRate(config.optimizer.replayed_rates, config.max_steps, config.optimizer)
    resumed_peak = checkpoint.read_peak_rate(launch.folder.checkpoint(launch.step)) if launch.step else None
    return AutoRate(policy, optimizer, backoff, config, resumed_peak)


def load_policy(config: Config, launch: Launch, device: torch.device, reporter: Reporter) -> Policy:
    reporter.status("loading the model")
    dtype = getattr(torch, launch.dtype)
    shards = ShardingOptions(config.trainer.copies, config.trainer.cpu_offload) if launch.sizes.shard_base else None
    frozen: Frozen = "experts" if launch.frozen_experts else "routers"
    policy = Policy(
        launch.model_dir,
        config.lora,
        dtype,
        device,
        config.seed,
        shards,
        config.trust_remote_code,
        frozen,
        launch.setup,
        launch.folder.images,
    )
    if launch.step:
        policy.load(launch.folder.checkpoint(launch.step))
    elif launch.start_from:
        policy.load(launch.start_from)
    policy.share_prefixes = config.trainer.share_prefixes
    policy.recompute(launch.sizes.recomputed_blocks)

    reporter.status("checking the fast paths and compiling" if device.type == "cuda" else "checking the fast paths")
    for warning in enable_fast_paths(policy):
        reporter.warn(warning)

    size = sum(parameter.numel() for parameter in policy.trained().values())
    reporter.stage(f"trainer ready: {size:,} {policy.tuning.parameters_are}, {LAYOUT_DESCRIPTIONS[policy.layout]}")
    return policy


if __name__ == "__main__":
    run_service("trainer", main)
