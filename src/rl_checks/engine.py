"""Runs the embedded engine in this process, without its server."""

from pathlib import Path

from inference.embedded.engine import Engine
from inference.embedded.loading import load_runner
from inference.embedded.lora import Adapter
from inference.embedded.request import Request
from rl_core.model.setup import ModelSetup


def start_engine(
    model_dir: Path, adapter: Path, device: str, dtype: str, cache_bytes: int = 2**26, setup: ModelSetup | None = None
) -> tuple[Engine, Adapter]:
    """Returns an engine, and the adapter as it has loaded it. It fails if a fast path had to be turned off."""
    warnings: list[str] = []
    runner = load_runner(str(model_dir), device, dtype, cache_bytes, max_seq_len=512, warn=warnings.append, setup=setup)
    assert warnings == [], warnings
    return Engine(runner, max_requests=256), runner.adapters.read("random", adapter)


def generate(engine: Engine, adapter: Adapter, prompts: list[list[int]], max_tokens: int) -> list[Request]:
    """Samples a completion of each prompt, and returns the finished requests."""
    requests = [Request(prompt, adapter, max_tokens, temperature=0.7, seed=seed) for seed, prompt in enumerate(prompts)]
    for request in requests:
        engine.submit(request)
    while not engine.idle:
        engine.step()
    return requests
