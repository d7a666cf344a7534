"""IPO drops a token once its probability is far from the sampler's, whatever the sign of its advantage.

loss = -[|exp(p) - exp(m)| <= max_move] A s + penalty (p - m)^2
"""

from pydantic import NonNegativeFloat, PositiveFloat

from trainer.losses import LossBatch, LossResult, loss
from trainer.losses.builtin import log_ratio_of


@loss(advantage="mean")
def ipo(batch: LossBatch, max_move: PositiveFloat = 0.3, penalty: NonNegativeFloat = 0.0) -> LossResult:
    log_ratio = log_ratio_of(batch.logprobs, batch.sampler_logprobs)
    keep = (batch.logprobs.exp() - batch.sampler_logprobs.exp()).abs() <= max_move
    return keep * -batch.advantages * log_ratio.exp() + penalty * log_ratio**2, {"clipped": ~keep}
