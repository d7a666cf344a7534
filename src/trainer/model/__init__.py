"""The policy is a transformers model with any adapter, sharded by FSDP2, that turns tokens into logprobs."""
