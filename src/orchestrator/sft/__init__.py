"""The orchestrator of `rl sft`: examples to batches, with no sampling."""
