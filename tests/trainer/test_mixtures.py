"""A mixture of experts needs no entry of its own: its adapter gives PEFT's gradient, and the engine's samples."""

import pytest

from rl_checks import engine, reference
from rl_checks.batches import random_trees
from rl_checks.training import gradient, start_policy
from rl_core.config import Config
from rl_core.model.setup import ModelSetup
from trainer.model.perturb import perturbed
from trainer.weights.writers import writer_for


@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe", "gpt_oss", "deepseek_v3"])
def test_another_mixture_trains_and_samples_as_peft_does(kind, one_rank, tiny, tmp_path):
    policy, batch = start_policy(tiny(kind)), random_trees(1)
    assert not [name for name in policy.trained() if any(map(name.count, (".experts.", "router", "gate.")))]
    with perturbed(policy, 0.05):
        writer = writer_for(policy, Config(model=str(tiny(kind)), env=[{"id": "e"}]), str(tiny(kind)), ModelSetup())
        writer.stage(tmp_path / "adapter", served=False)()
        found, _ = gradient(policy, batch, 100)
    (adapter,) = tmp_path.iterdir()
    plain = reference.load(tiny(kind), adapter)
    assert reference.relative_error(found, reference.grpo_gradient(plain, batch)) < 1e-4

    started, loaded = engine.start_engine(tiny(kind), adapter, "cpu", "float32")
    assert (
        reference.mismatch(plain, engine.generate(started, loaded, [[5, 6, 7], [8, 9]], 12), temperature=0.7)[0] < 1e-7
    )
