"""Takes a run folder back to a checkpoint's step, so that no step is recorded twice. It may be cut short and redone."""

import asyncio
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import msgspec

from rl_core import files
from rl_core.errors import InputError
from rl_core.network.client import InferenceClient, InferenceError
from rl_core.run import history
from rl_core.run.folder import RunFolder, write_config

UNLOAD_SECONDS = 3


def rewind(folder: RunFolder, step: int) -> None:
    clear_unfinished(folder)
    last = history.last_step(folder) or step
    if folder.final.exists():  # the run goes on past its end
        folder.adapters.mkdir(exist_ok=True)
        shutil.rmtree(kept := folder.adapters / f"final-step_{last}", ignore_errors=True)
        folder.final.rename(kept)
    for later, path in files.by_step(folder.checkpoints).items():
        if later > step:
            shutil.rmtree(kept := path.with_name(f"damaged-{path.name}"), ignore_errors=True)
            path.rename(kept)

    kept_until = step or -1  # a run that starts over evaluates the base model again
    for table in (folder.metrics, folder.evals, folder.fingerprints):
        if table.exists():
            rows = [row for row in files.read_rows(table) if row["step"] <= kept_until]
            files.replace_file(table, msgspec.json.Encoder().encode_lines(rows))
    # Only what has just these names is Tercet's. A user may have put a copy beside it.
    written = [
        (folder.rollouts, r"step_(\d+)\.jsonl", kept_until),
        (folder.tokens, r"step_(\d+)\.safetensors", kept_until),
        (folder.adapters, r"step_(\d+)", kept_until),
        (folder.eval_rollouts, r".*-(?:train|eval)-step_(\d+)\.jsonl", kept_until),
        (folder.sources, r"(?:loss|advantage)-step_(\d+)\.py", step + 1),
    ]
    for inner, pattern, limit in written:
        for path in [*inner.glob("*step_*")]:
            if (match := re.fullmatch(pattern, path.name)) and int(match[1]) > limit:
                files.remove(path)


@contextmanager
def undone_if_fruitless(folder: RunFolder, step: int, config: str, was_complete: bool) -> Iterator[None]:
    """A resume that fails before its first step gives the run its settings and its `final/` back."""
    try:
        yield
    except BaseException as error:
        with suppress(OSError):
            if history.last_step(folder) <= step:
                if was_complete and not folder.final.exists():
                    (folder.adapters / f"final-step_{step}").rename(folder.final)
                if was_complete or isinstance(error, InputError):
                    write_config(folder.config, config)
        raise


def clear_unfinished(folder: RunFolder) -> None:
    for path in [*folder.path.glob(".*.partial"), *folder.path.glob("*/.*.partial")]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def release_weights(folder: RunFolder, addresses: Iterable[str | None]) -> None:
    """Deletes the published versions, after unloading them from the servers that live on."""

    async def unload(address: str) -> None:
        async with asyncio.timeout(UNLOAD_SECONDS), InferenceClient(address) as client:
            for model in await client.models():
                if model["id"] in names:
                    await client.unload_adapter(model["id"])

    names = {path.name for path in folder.published()}
    for address in filter(None, addresses if names else ()):
        with suppress(InferenceError, TimeoutError):
            asyncio.run(unload(address))
    for path in folder.published():
        shutil.rmtree(path, ignore_errors=True)
    folder.weights.mkdir(exist_ok=True)
