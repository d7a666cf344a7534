from trainer.losses.api import LossBatch

from trainer.losses.api import loss

@loss(advantage='mean')
def mine(batch: LossBatch):
    return (-(batch.advantages + 1) * batch.logprobs, {'mine': 7})


bundled_loss = mine
