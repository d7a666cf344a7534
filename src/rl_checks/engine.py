"""The embedded engine in this process, without its server."""

from pathlib import Path

from inference.embedded.engine import Engine
from inference.embedded.loading import load_runner
from inference.embedded.lora import Adapter
from inference.embedded.request import Request


def start_engine(
    model_dir: Path, adapter: Path, device: str, dtype: str, cache_bytes: int = 2**26
) -> tuple[Engine, Adapter]:
    warnings: list[str] = []
    runner = load_runner(str(model_dir), device, dtype, cache_bytes, 512, warnings.append)
    assert warnings == [], warnings
    return Engine(runner, 256), runner.adapters.read("random", adapter)


def decode(engine: Engine, adapter: Adapter, prompts: list[list[int]], tokens: int) -> list[Request]:
    requests = [Request(prompt, adapter, tokens, temperature=0.7, seed=seed) for seed, prompt in enumerate(prompts)]
    for request in requests:
        engine.submit(request)
    while not engine.idle:
        engine.step()
    return requests
