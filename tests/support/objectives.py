"""Objectives that exercise each averaging rule and each costly input, and their plain counterparts."""

from statistics import fmean

import torch

from rl_checks import reference
from trainer.losses.trial import Trial

SETTINGS = {
    **{rule: {"average": rule} for rule in ("token", "rollout", "example", "constant")},
    "penalties": {"kl_weight": 0.5, "entropy_weight": 0.3},
}


def reinforce(batch):
    metrics = {"token": batch.logprobs, "rollout": batch.rewards, "number": batch.logprobs[batch.mask].mean()}
    return -batch.advantages * batch.logprobs, metrics


def plain(model, batch, average="token", kl_weight=0, entropy_weight=0, temperature=0.7):
    """The gradient of `reinforce`, its loss and its metrics, a turn at a time in transformers and PEFT."""

    def score(turn):
        ids = torch.tensor([turn.prompt_ids + turn.sampled_ids])
        every = reference.distribution(model(ids).logits[0, len(turn.prompt_ids) - 1 : -1], temperature)
        return every[range(len(every)), turn.sampled_ids], -(every.exp() * every).sum(-1)

    def terms(rollout):
        for turn in rollout.turns:
            with model.disable_adapter(), torch.no_grad():
                base = score(turn)[0]
            own, entropy = score(turn)
            seen.extend(own.tolist())
            kl = ((base - own).exp() - (base - own) - 1) * (own - own.detach()).exp()
            kl = kl * (own.detach() - own.new(turn.logprobs)).exp().clamp(max=2)
            yield -rollout.advantage * own + kl_weight * kl - entropy_weight * entropy

    seen = []
    groups = [[torch.cat([*terms(rollout)]) for rollout in group.rollouts] for group in batch.groups]
    rollouts = [each for group in groups for each in group]
    loss = {
        "token": torch.cat(rollouts).mean(),
        "rollout": sum(each.mean() for each in rollouts) / len(rollouts),
        "example": sum(torch.cat(group).mean() for group in groups) / len(groups),
        "constant": torch.cat(rollouts).sum() / (len(rollouts) * 16),
    }[average]
    model.zero_grad()
    loss.backward()
    rewards = [rollout.reward for group in batch.groups for rollout in group.rollouts]
    metrics = {
        "loss": loss.item(),
        "loss/token": fmean(seen),
        "loss/number": fmean(seen),
        "loss/rollout": fmean(rewards),
    }
    weights = {name.replace(".default", ""): each.grad for name, each in model.named_parameters() if "lora_" in name}
    return weights, metrics


def apply(objective, batch):
    """Returns the loss's values and gradients."""
    return Trial(objective).apply(batch)
