"""The policy: a transformers model with its adapter, sharded by FSDP2, as a function from tokens to logprobs."""
