"""A whole trainer step at full size on fake CUDA tensors, as rank 0 of a fake process group.

It runs the real policy, FSDP2, loss and optimizer, and measures their peak memory. The model needs only config.json.
"""

from contextlib import ExitStack
from unittest.mock import patch

import torch
import torch.distributed as dist
from bitsandbytes.functional import quantize_4bit
from torch.distributed._tools.mem_tracker import MemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore

from rl.planning.memory import GIB
from rl_checks.training import GRPO
from rl_core.images.tokens import image_ids
from rl_core.messages import TrainBatch
from rl_torch.loading import load_model
from rl_torch.nf4 import Nf4Linear
from rl_torch.offload import Offloader
from rl_torch.vision import vision_of
from support.algorithms import batch_for, objectives_for
from support.rehearsal import plan, run_cases
from support.rehearsal.fake_cuda import DEVICE, fake_cuda
from support.vision import picture
from trainer.gradient import accumulate_gradient
from trainer.memory_warmup import largest_batch
from trainer.model import fast_paths, loading
from trainer.model.policy import Policy
from trainer.model.sharding import ShardingOptions
from trainer.optimizers.updater import Updater
from trainer.tokens.batch import TokenBatch

FAULTS = {
    "a tensor left on the CPU": ("trainer.tokens.batch_loss.upload", lambda values, device: values),
    "a changed shape": (
        "trainer.model.attention.FlashTreeAttention.attend",
        lambda self, query, key, *_: query[:, : key.shape[1]],
    ),
}
KEY = "0" * 15
build_real = loading.build


def do_nothing(*_):
    pass


class PeakTracker(MemTracker):
    """Without the accounts for each module, which are slow, and fail on frozen weights."""

    _pre_fw_hook = _post_fw_hook = _pre_bw_hook = _post_bw_hook = do_nothing


def build_fake(folder, dtype, device, setup, empty, trust_remote_code):
    model = build_real(folder, dtype, device, setup, True, trust_remote_code)
    if empty:
        return model
    model.to_empty(device=DEVICE)
    for name, layer in list(model.get_decoder().named_modules()) if setup.nf4 else ():
        if isinstance(layer, torch.nn.Linear):
            packed = quantize_4bit(layer.weight.data, compress_statistics=True, quant_type="nf4")
            model.get_decoder().set_submodule(name, Nf4Linear(*packed, layer.bias))
    return model


def encode_an_image(folder, setup):
    """A tower cannot run on fake tensors, since its shapes depend on their values."""
    on_the_cpu = vision_of(load_model(folder, torch.bfloat16, "cpu", setup, False), folder, setup)
    on_the_cpu._encode(KEY, lambda key: picture(0))
    return on_the_cpu


def show_an_image(policy, batch, on_the_cpu):
    policy._vision._encoded, policy._vision._grids = on_the_cpu._encoded, on_the_cpu._grids
    ids = image_ids(KEY, len(on_the_cpu._encoded[KEY].ids))
    batch.rollouts[0].turns[0].new_prompt_ids[1 : 1 + len(ids)] = ids


def rehearse(arguments, gpus, gib, capability=89, fault=None, algorithms=None):
    config, model, placement = plan(arguments, gpus, gib, "trainer", capability)
    sizes = placement.sizes
    encoded_on_the_cpu = encode_an_image(config.model, model.setup) if model.setup.sees_images else None
    with ExitStack() as stack:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=placement.ranks)
        stack.callback(dist.destroy_process_group)
        stack.enter_context(fake_cuda(divmod(capability, 10)))
        stack.enter_context(patch.multiple(loading, build=build_fake, fill_model=do_nothing, fill=do_nothing))
        # The other ranks say nothing.
        stack.enter_context(patch("trainer.tokens.rank_results.gather", lambda value: [value]))
        if fault:
            stack.enter_context(patch(*FAULTS[fault]))

        shards = ShardingOptions(config.trainer.copies) if sizes.shard_base else None
        policy = Policy(
            config.model, config.lora, getattr(torch, placement.dtype), DEVICE, 0, shards, setup=model.setup
        )
        policy.recompute(sizes.recomputed_blocks)
        policy.use([path for path in fast_paths._candidates(policy) if path != "compilation"])
        optimizer = Updater(policy.trained(), config.optimizer)
        for weight in policy.trained().values():  # so that the optimizer has its moments, as in any later step
            weight.grad = torch.zeros_like(weight)
        optimizer.update(1e-5)

        if sizes.takes_turns:
            base = Offloader(weight for weight in policy.parameters() if not weight.requires_grad)
            base.leave_device()
            assert not any(weight.numel() for weight in policy.parameters() if not weight.requires_grad)
            base.return_to_device()

        # Two micro-batches for each rank: the second runs beside the gradient of the first.
        budget = sizes.micro_batch_tokens
        batch = TrainBatch.of(
            largest_batch(budget, config.max_seq_len, config.sampling.max_tokens, 2 * placement.ranks)
        )
        objectives = [GRPO]
        if algorithms:
            batch, objectives = TrainBatch.of(batch_for(algorithms)), objectives_for(algorithms)
        if model.setup.sees_images:
            show_an_image(policy, batch, encoded_on_the_cpu)
        tracker = PeakTracker()
        tracker.track_external(
            *policy.parameters(), *(each for state in optimizer.state().values() for each in state.values())
        )
        with tracker:
            accumulate_gradient(policy, batch, TokenBatch.of(batch), objectives, config.sampling, budget)
            optimizer.update(1e-5)
    planned = placement.needs["trainer"]
    return {
        "peak_gib": tracker.get_tracker_snapshot("peak")[DEVICE]["Total"] / GIB,
        "planned_gib": (sum(planned.values()) - planned["runtime"]) / GIB,  # the tracker sees only tensors
        "ranks": placement.ranks,
        "takes_turns": sizes.takes_turns,
        "fast_paths": policy.fast_paths,
        "recomputed_blocks": sizes.recomputed_blocks,
    }


if __name__ == "__main__":
    run_cases(rehearse)
