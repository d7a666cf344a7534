"""A base in 4 bits, against plain transformers + PEFT on the weights that bitsandbytes makes of those bits."""

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from rl_checks import engine, reference
from rl_checks.batches import random_trees
from rl_checks.training import gradient, start_policy
from rl_core.config import Sampling
from rl_core.messages import TrainBatch
from rl_core.model.setup import ModelSetup
from support.nf4 import dequantised
from trainer.scoring import score_this_ranks_share

NF4 = ModelSetup(nf4=True)


@pytest.mark.parametrize("kind", ["llama", "qwen2"])  # the second has biases
def test_the_gradient_is_that_of_the_dequantised_model_also_after_an_eval(kind, one_rank, tiny, adapter, tmp_path):
    policy, batch = start_policy(tiny(kind), adapter(kind), recompute=1, setup=NF4), random_trees(1)
    expected = reference.grpo_gradient(reference.load(dequantised(tiny(kind), tmp_path), adapter(kind)), batch)
    of_original = reference.grpo_gradient(reference.load(tiny(kind), adapter(kind)), batch)
    assert reference.relative_error(of_original, expected) > 0.1
    for _ in range(2):
        assert reference.relative_error(gradient(policy, batch, 100)[0], expected) < 1e-4
        score_this_ranks_share(policy, TrainBatch.of(batch).rollouts, Sampling(), 100)

    block_bytes = sum(weight.nbytes for weight in policy.blocks[0].parameters() if not weight.requires_grad)
    plain_block = reference.load(tiny(kind)).model.layers[0]
    assert block_bytes < sum(weight.nbytes for weight in plain_block.parameters()) / 7


def test_a_checkpoint_that_is_quantised_already_trains_alike(one_rank, tiny, adapter, tmp_path):
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    AutoModelForCausalLM.from_pretrained(tiny(), quantization_config=settings).save_pretrained(tmp_path / "packed")
    policy, batch = start_policy(tmp_path / "packed", adapter(), setup=NF4), random_trees(1)
    expected = reference.grpo_gradient(reference.load(dequantised(tiny(), tmp_path / "plain"), adapter()), batch)
    assert reference.relative_error(gradient(policy, batch, 100)[0], expected) < 1e-4


def test_the_embedded_engine_samples_from_the_dequantised_model(tiny, adapter, tmp_path):
    started, loaded = engine.start_engine(tiny(), adapter(), "cpu", "float32", setup=NF4)
    plain = reference.load(dequantised(tiny(), tmp_path), adapter())
    for prompts in ([[5, 6, 7], [8, 9]], [[10, 11]]):  # one row takes another kernel
        assert reference.mismatch(plain, engine.generate(started, loaded, prompts, 8), temperature=0.7)[0] < 1e-7


def test_it_trains_in_bfloat16(one_rank, tiny, adapter, tmp_path):
    policy, batch = start_policy(tiny(), adapter(), dtype=torch.bfloat16, setup=NF4), random_trees(1)
    expected = reference.grpo_gradient(reference.load(dequantised(tiny(), tmp_path, torch.bfloat16), adapter()), batch)
    assert reference.relative_error(gradient(policy, batch, 100)[0], expected) < 0.25
