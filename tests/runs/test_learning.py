"""A whole run against GRPO written out in plain transformers + PEFT."""

from collections import defaultdict
from statistics import fmean, stdev

import pytest
import torch
from safetensors.torch import load_file

from rl_checks import reference
from support.runs import rl, rows, turns_of, write_config


@pytest.fixture(scope="module")
def flat_run(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("flat")
    return folder / "run", rl(*write_config(folder, tiny(), {"flat_rollouts": 10**6}, max_steps=2))


@pytest.mark.tier(1)
def test_a_flat_batch_completes_its_step_with_no_update_and_the_last_line_says_so(flat_run):
    run, done = flat_run
    assert "done: no step had a gradient, so the result is untrained" in done.stdout.splitlines()[-1]
    metrics = rows(run / "metrics.jsonl")
    assert [(row["step"], row["groups/flat"], row["tokens/computed"]) for row in metrics] == [(1, 1, 0), (2, 1, 0)]
    assert metrics[0]["mismatch_kl"] is None
    adapter = load_file(run / "final/adapter_model.safetensors")
    assert not any(tensor.any() for name, tensor in adapter.items() if "lora_B" in name)


@pytest.mark.tier(1)
def test_two_ranks_end_with_the_adapter_of_plain_grpo_on_the_same_rollouts(flat_run, tiny, tmp_path):
    settings = {"max_steps": 5, "sampling": {"temperature": 0.7}, "trainer": {"ranks": 2, "micro_batch_tokens": 128}}
    rl(*write_config(tmp_path, tiny(), {"flat_rollouts": 20}, **settings))  # all of step 1, and a group of step 2
    run = tmp_path / "run"

    model = reference.load(tiny(), flat_run[0] / "final")  # that run never left the first weights of this seed
    weights = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=3e-3, weight_decay=0)
    for row in rows(run / "metrics.jsonl")[1:]:
        rollouts = rows(run / f"rollouts/step_{row['step']}.jsonl")
        turns = [turns_of(rollout)[0] for rollout in rollouts]
        terms = zip(advantages(rollouts), reference.logprobs(model, turns, temperature=0.7), strict=True)
        optimizer.zero_grad()
        torch.cat([-advantage * logprobs for advantage, logprobs in terms]).mean().backward()
        assert row["grad_norm"] == pytest.approx(torch.nn.utils.clip_grad_norm_(weights, 1.0).item(), rel=1e-3)
        assert row["reward/mean"] == pytest.approx(fmean(rollout["reward"] for rollout in rollouts))
        optimizer.step()

    assert row["step"] == 5
    final = dict(reference.load(tiny(), run / "final").named_parameters())
    expected = {name: each for name, each in model.named_parameters() if each.requires_grad}
    assert reference.relative_error({name: final[name] for name in expected}, expected) < 1e-2


def advantages(rollouts):
    rewards = defaultdict(list)
    for rollout in rollouts:
        rewards[rollout["group"]].append(rollout["reward"])
    pairs = [(rollout["reward"], rewards[rollout["group"]]) for rollout in rollouts]
    return [(reward - fmean(group)) / (stdev(group) or 1) for reward, group in pairs]
