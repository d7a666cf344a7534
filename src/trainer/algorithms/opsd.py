"""On-policy self-distillation: the teacher is the policy itself, shown a hint (Zhao et al. 2026; Hübotter et al. 2026).

The loss is that of opd.py, where q is the newest policy's logprob after the hint. Without a hint, q = m.
"""

import asyncio
from typing import Any, Literal

from rl_core.messages import Group, Rollout
from trainer.algorithms.opd import opd
from trainer.losses import Models, loss

Hint = Literal["demonstration", "feedback", "sibling"]
TEMPLATES = {
    "demonstration": "A good reply is:\n{hint}",
    "feedback": "An earlier attempt got this feedback:\n{hint}",
    "sibling": "A good reply is:\n{hint}",
}


def find_hint(group: Group, rollout: Rollout, hint: Hint) -> str:
    if hint == "demonstration":
        return str(group.info.get("demonstration") or group.info["answer"])
    if hint == "feedback":
        replies = [message for message in rollout.completion if message["role"] != "assistant"]
        return rollout.feedback or "\n".join(str(message["content"]) for message in replies)
    best = max(group.rollouts, key=lambda sibling: sibling.reward)
    has_succeeded = best.reward > max(rollout.reward, sum(group.reward_range) / 2)
    return str(best.completion[-1]["content"] or "") if has_succeeded else ""


async def ask_self(group: Group, models: Models, hint: Hint = "demonstration", template: str = "") -> dict[str, Any]:
    async def logprobs(rollout: Rollout) -> list[list[float]]:
        if text := find_hint(group, rollout, hint):
            return await models.policy.logprobs(rollout, (template or TEMPLATES[hint]).replace("{hint}", text))
        if hint != "sibling":
            models.warn(f'opsd: a rollout of "{group.env}" has no {hint}, so it teaches nothing.')
        return [turn.logprobs for turn in rollout.turns]

    return {"teacher_logprobs": await asyncio.gather(*map(logprobs, group.rollouts))}


opsd = loss(opd, advantage="none", needs="policy_logprobs", annotate=ask_self)
