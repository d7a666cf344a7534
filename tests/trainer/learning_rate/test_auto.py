"""The rate that sets itself, against plain transformers + PEFT with torch's AdamW."""

import pytest
import torch

from rl_checks import reference
from rl_checks.training import GRPO, objective, start_policy
from rl_core.config import Config, Sampling
from rl_core.messages import TrainBatch
from support.batches import random_batch
from trainer.gradient import accumulate_gradient
from trainer.learning_rate import auto
from trainer.learning_rate.rule import target_divergence
from trainer.oom import OomBackoff
from trainer.optimizers.updater import Updater
from trainer.tokens.batch import TokenBatch


class Trained:
    def __init__(self, model, adapter, first_rate, dropout=0.0, objective=GRPO, **settings):
        self.objective = objective
        config = Config(model="m", env=[{"id": "e"}], lora={"r": 4, "alpha": 8, "dropout": dropout}, **settings)
        self.policy = start_policy(model, adapter, lora=config.lora)
        self.policy.set_dropout(True)
        self.optimizer = Updater(self.policy.trained(), config.optimizer)
        self.rate = auto.AutoRate(
            self.policy, self.optimizer, OomBackoff(self.policy, 60, 60, print), config, first_rate
        )

    def step(self, batch):
        rate = self.rate.begin_step(batch.step)
        train_batch = TrainBatch.of(batch)
        tokens = TokenBatch.of(train_batch)
        accumulate_gradient(self.policy, train_batch, tokens, [self.objective], Sampling(), 60)
        self.optimizer.update(rate)
        return self.rate.end_step(train_batch)

    def weights(self):
        return {name: parameter.full_tensor().detach().clone() for name, parameter in self.policy.trained().items()}


def batch_of(step, **sizes):
    batch = random_batch(step, **sizes)
    batch.step = step
    return batch


@torch.no_grad()
def logprobs_with_signal(model, batch):
    rollouts = batch.groups[0].rollouts + batch.groups[2].rollouts  # the second group is flat
    return torch.cat(reference.logprobs(model, [turn for rollout in rollouts for turn in rollout.turns]))


@pytest.mark.parametrize(("first_rate", "optimizer"), [(1e-5, {}), (0.5, {}), (1e-5, {"warmup_steps": 4})])
def test_the_weights_are_plain_adamws_at_the_logged_rates(one_rank, tiny, adapter, first_rate, optimizer):
    ours = Trained(tiny(), adapter(), first_rate, optimizer=optimizer)
    plain = reference.load(tiny(), adapter())
    trained = {name.replace(".default", ""): each for name, each in plain.named_parameters() if each.requires_grad}
    start = ours.weights()
    adam = torch.optim.AdamW(trained.values(), betas=(0.5, 0.999), weight_decay=0)

    for step in (1, 2, 3):
        batch = batch_of(step)
        metrics = ours.step(batch)
        assert metrics["peak_learning_rate"] != first_rate

        before = logprobs_with_signal(plain, batch)
        reference.grpo_gradient(plain, batch)
        torch.nn.utils.clip_grad_norm_(trained.values(), 1)
        adam.param_groups[0]["lr"] = metrics["learning_rate"]
        adam.step()
        divergence = ((logprobs_with_signal(plain, batch) - before) ** 2).sum().item() / 2 / 6
        assert metrics["update_kl"] == pytest.approx(divergence, rel=0.2)
        assert divergence < 5 * target_divergence(step)

    def moved(weights):
        return {name: weights[name].detach() - start[name] for name in start}

    assert reference.relative_error(moved(ours.weights()), moved(trained)) < 0.01


def test_a_magnified_measurement_finds_the_same_divergence(one_rank, tiny, adapter, monkeypatch):
    plain = Trained(tiny(), adapter(), 1e-5).step(batch_of(1))
    monkeypatch.setattr(auto, "MEASURABLE_DIVERGENCE", 2)
    assert Trained(tiny(), adapter(), 1e-5).step(batch_of(1)) == pytest.approx(plain, rel=0.05)


@pytest.mark.parametrize("signal", ["one group", "none", "not finite"])
def test_the_rate_does_not_rise_on_a_step_with_little_signal(one_rank, tiny, adapter, signal):
    ours = Trained(tiny(), adapter(), 1e-6)
    risen = ours.step(batch_of(1))["learning_rate"]
    assert risen > 1e-6

    batch = batch_of(2, groups=3 if signal == "not finite" else 2)
    if signal != "one group":
        for rollout in batch.groups[0].rollouts:
            rollout.advantage = 0.0 if signal == "none" else float("nan")
    assert ours.step(batch)["learning_rate"] == risen


def test_dropouts_noise_is_not_taken_for_movement(one_rank, tiny, adapter):
    assert Trained(tiny(), adapter(), 1e-7, dropout=0.5).step(batch_of(1))["update_kl"] < 1e-5


def test_the_first_update_is_measured_however_late_it_comes(one_rank, tiny, adapter):
    assert Trained(tiny(), adapter(), 0.5).step(batch_of(101))["learning_rate"] <= 1e-3


def test_an_update_from_an_entropy_bonus_alone_is_measured_too(one_rank, tiny, adapter):
    batch = batch_of(1)
    for group in batch.groups:
        for rollout in group.rollouts:
            rollout.advantage = 0.0
    metrics = Trained(tiny(), adapter(), 1e-5, objective=objective(entropy_weight=1.0)).step(batch)
    assert metrics["update_kl"] > 0
    assert metrics["learning_rate"] == 1e-5
