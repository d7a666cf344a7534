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
    assert "done: no step had a gradient, so the weights are as they began" in done.stdout.splitlines()[-1]
    metrics = rows(run / "metrics.jsonl")
    assert [(row["step"], row["groups/flat"], row["tokens/computed"]) for row in metrics] == [(1, 1, 0), (2, 1, 0)]
    assert metrics[0]["mismatch_kl"] is None
    adapter = load_file(run / "final/adapter_model.safetensors")
    assert not any(tensor.any() for name, tensor in adapter.items() if "lora_B" in name)


@pytest.mark.tier(1)
def test_two_ranks_end_with_the_adapter_of_plain_grpo_on_the_same_rollouts(flat_run, tiny, tmp_path):
    settings = {"max_steps": 5, "sampling": {"temperature": 0.7}, "trainer": {"ranks": 2, "micro_batch_tokens": 128}}
    rl(*write_config(tmp_path, tiny(), {"flat_rollouts": 20}, **settings))  # all of step 1, and a group of step 2
    assert_ends_as_plain_adamw(tmp_path / "run", tiny(), flat_run[0], grpo, steps=range(2, 6))


def test_with_extra_rollouts_and_max_rl_a_run_repeats_and_ends_with_the_plain_adapter(flat_run, tiny, tmp_path):
    settings = {"sampling": {"temperature": 0.7, "max_tokens": 2}, "extra_rollouts": 6, "advantage": {"name": "max_rl"}}
    samples = []
    for folder in (tmp_path / "first", tmp_path / "again"):
        folder.mkdir()
        rl(*write_config(folder, tiny(), rollouts_per_example=2, **settings))
        samples.append([each["turns"] for each in rows(folder / "run/rollouts/step_4.jsonl")])
    assert samples[0] == samples[1]  # to the logprobs' last digit
    assert len({row["rollouts/extra"] for row in rows(folder / "run/metrics.jsonl")}) > 1
    assert_ends_as_plain_adamw(folder / "run", tiny(), flat_run[0], max_rl, steps=range(1, 5))


def assert_ends_as_plain_adamw(run, base, untrained_run, advantage, steps):
    model = reference.load(base, untrained_run / "final")  # that run never left the first weights of this seed
    weights = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=3e-3, weight_decay=0)
    for row in rows(run / "metrics.jsonl")[steps.start - 1 :]:
        rollouts = rows(run / f"rollouts/step_{row['step']}.jsonl")
        turns = [turns_of(rollout)[0] for rollout in rollouts]
        terms = zip(advantages(rollouts, advantage), reference.logprobs(model, turns, temperature=0.7), strict=True)
        optimizer.zero_grad()
        torch.cat([-value * logprobs for value, logprobs in terms]).mean().backward()
        assert row["grad_norm"] == pytest.approx(torch.nn.utils.clip_grad_norm_(weights, 1.0).item(), rel=1e-3)
        assert row["reward/mean"] == pytest.approx(fmean(each["reward"] for each in rollouts if not each["extra"]))
        optimizer.step()

    assert row["step"] == steps[-1]
    final = dict(reference.load(base, run / "final").named_parameters())
    expected = {name: each for name, each in model.named_parameters() if each.requires_grad}
    assert reference.relative_error({name: final[name] for name in expected}, expected) < 1e-2


def advantages(rollouts, advantage):
    rewards = defaultdict(list)
    for rollout in rollouts:
        rewards[rollout["group"]].append(rollout["reward"])
    return [advantage(rollout["reward"], rewards[rollout["group"]]) for rollout in rollouts]


def grpo(reward, group):
    return (reward - fmean(group)) / (stdev(group) or 1)


def max_rl(reward, group):
    return (reward - fmean(group)) / (fmean(group) or 1)
