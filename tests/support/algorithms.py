"""Batches for the built-in algorithms, and each one's formula in plain transformers + PEFT."""

import random

import torch

from rl_checks import reference
from rl_checks.training import gradient_of, objective
from rl_core.config import Optimizer, Sampling
from rl_core.messages import EnvironmentSpan, TrainBatch
from rl_core.plugins import ALGORITHMS, PluginSource
from support.batches import random_batch
from trainer.distributed import local_rows, local_shard
from trainer.gradient import accumulate_gradient
from trainer.oom import OomBackoff
from trainer.step_hooks import StepHooks

TEMPERATURE = 0.7
CASES = [*ALGORITHMS, "opd+echo"]  # the last has an algorithm for each environment
MUON = Optimizer(name="muon", weight_decay=0.1)


def built_in(name, **args):
    source = PluginSource.find("loss", name)
    return objective(source.load(source.read()), args=args)


def batch_for(case):
    """Has advantages by token, a teacher's logprobs, tokens of the environment, and a flat second group."""
    rng, batch = random.Random(0), random_batch(11, groups=4)
    for number, group in enumerate(batch.groups):
        group.algorithm = number % len(case.split("+"))
        has_echo = case.split("+")[group.algorithm] == "echo"
        for rollout in group.rollouts:
            for turn_id, turn in enumerate(rollout.turns):
                turn.values["teacher_logprobs"] = [rng.uniform(-8, -3) for _ in turn.sampled_ids]
                turn.advantages = [rollout.advantage * rng.random() for _ in turn.sampled_ids]
                end = len(turn.prompt_ids)
                if has_echo and turn_id and end > 1:
                    turn.environment_spans = [EnvironmentSpan(end - 1, end, from_tool=rng.random() < 0.5)]
    return batch


def objectives_for(case):
    return [built_in(name, **({"user_weight": 0.5} if name == "echo" else {})) for name in case.split("+")]


def train_step(policy, case, budget):
    """Returns the gradient and the metrics, from the hooks and passes that the trainer's loop runs."""
    policy.zero_grad()
    batch, sampling, objectives = (
        TrainBatch.of(batch_for(case)),
        Sampling(temperature=TEMPERATURE),
        objectives_for(case),
    )
    hooks = StepHooks(policy, OomBackoff(policy, budget, 32, print), sampling, objectives)
    tokens = hooks.before_step(batch)
    accumulate_gradient(policy, batch, tokens, objectives, sampling, budget)
    return gradient_of(policy), hooks.after_step(tokens) | tokens.metrics(), tokens


def plain(model, case):
    """Returns the gradient and the loss."""
    batch = batch_for(case)
    rows = [
        (_terms(model, rollout), case.split("+")[group.algorithm])
        for group in batch.groups
        for rollout in group.rollouts
    ]
    entropies = torch.cat([row["entropy"] for row, _ in rows]).sort(descending=True).values
    threshold = entropies[round(0.2 * len(entropies)) - 1]
    environment = [term for row, _ in rows for term in row["environment"]]

    loss = sum(environment) / max(len(environment), 1)
    for row, name in rows:
        p, m, q, a = row["own"], row["sampler"], row["teacher"], row["advantages"]
        ratio, weight = (p - p.detach()).exp(), (p.detach() - m).exp().clamp(max=2)
        grpo = -weight * a * ratio
        k3 = (row["base"] - p).exp() - (row["base"] - p) - 1
        distilled = -(a + q - p.detach()) * (p - m).exp() + 0.001 * (p - m) ** 2  # no probability here falls by 0.2
        by_token = {
            "ipo": -a * (p - m).exp() * ((p.exp() - m.exp()).abs() <= 0.3),
            "sapo": -weight * a * 4 / (1.05 - 0.05 * (a > 0)) * torch.sigmoid((1.05 - 0.05 * (a > 0)) * (ratio - 1)),
            "top_entropy": grpo * (row["entropy"] >= threshold - 1e-4),
            "adaptive_kl": grpo + 0.04 * k3 * weight * ratio,
            "echo": grpo,
            "opd": distilled,
            "opsd": distilled,
            "sft": -p,
            "judge": grpo,
        }[name]
        loss += by_token.mean() / len(rows) if name == "sapo" else by_token.sum() / len(entropies)
    model.zero_grad()
    loss.backward()
    return {
        name.replace(".default", ""): each.grad for name, each in model.named_parameters() if "lora_" in name
    }, loss.item()


def _terms(model, rollout):
    columns = {name: [] for name in ("own", "base", "entropy", "sampler", "teacher", "advantages")}
    environment = []
    for turn in rollout.turns:
        ids, start = torch.tensor(turn.prompt_ids + turn.sampled_ids), len(turn.prompt_ids)
        logits = model(ids[None]).logits[0]
        every = reference.distribution(logits[start - 1 : -1], TEMPERATURE)
        columns["own"].append(every[range(len(every)), turn.sampled_ids])
        columns["entropy"].append(-(every.exp() * every).sum(-1).detach())
        with model.disable_adapter(), torch.no_grad():
            columns["base"] += reference.logprobs(model, [turn], temperature=TEMPERATURE)
        columns["sampler"].append(torch.tensor(turn.logprobs))
        columns["teacher"].append(torch.tensor(turn.values["teacher_logprobs"]))
        columns["advantages"].append(torch.tensor(turn.advantages))
        for span in turn.environment_spans:
            logprob = logits[span.start - 1].log_softmax(-1)[ids[span.start]]
            environment.append(-(0.1 if span.from_tool else 0.5) * logprob)
    return {name: torch.cat(pieces) for name, pieces in columns.items()} | {"environment": environment}


def made_up_gradient(name, shape, step):
    """Is the same on any number of ranks, so that an optimizer's results compare exactly."""
    seed = sum(map(ord, name)) + step
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) / 1000


def update_with_made_up_gradient(policy, updater, step):
    train_step(policy, "ipo", 10_000)  # so that each parameter has a gradient that is sharded as it is
    for name, parameter in policy.trained().items():
        rows = local_rows(parameter)
        local_shard(parameter.grad).copy_(made_up_gradient(name, parameter.shape, step)[rows.start : rows.stop])
    updater.update(1e-2)


def weights_of(policy):
    return {name: parameter.full_tensor().detach().clone() for name, parameter in policy.trained().items()}
