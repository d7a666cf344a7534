"""The teacher plays the environment, and the student learns to write its replies (Kim and Rush 2016).

loss = -p, in each rollout that has a reward of at least `min_reward`
"""

from trainer.losses import LossBatch, LossResult, loss


@loss(advantage="none", needs="teacher_rollouts")
def sft(batch: LossBatch, min_reward: float = float("-inf")) -> LossResult:
    keep = batch.rewards >= min_reward
    return keep[:, None] * -batch.logprobs, {"kept": keep}
