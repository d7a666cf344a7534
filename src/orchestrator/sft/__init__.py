"""This package is the orchestrator of `rl sft`, which turns examples into batches with no sampling."""
