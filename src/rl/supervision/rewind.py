"""Takes a run folder back to a checkpoint's step, so that no step is recorded twice. It may be cut short and redone."""

import asyncio
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from rl_core import files
from rl_core.errors import InputError
from rl_core.network.client import InferenceClient, InferenceError
from rl_core.run import history
from rl_core.run.folder import RunFolder, write_config

UNLOAD_SECONDS = 3


def rewind(folder: RunFolder, step: int) -> None:
    clear_unfinished(folder)
    if folder.final.exists():  # the run goes on past its end
        folder.adapters.mkdir(exist_ok=True)
        _move(folder.final, _former_final(folder, history.last_step(folder) or step))
    for checkpoint_step, path in files.by_step(folder.checkpoints).items():
        if checkpoint_step > step:  # it was passed over, so it could not be read
            _move(path, path.with_name(f"damaged-{path.name}"))

    last_kept = step or -1  # a run that starts over evaluates the base model again
    for table in (folder.metrics, folder.evals, folder.fingerprints):
        if table.exists():
            rows = [row for row in files.read_rows(table) if row["step"] <= last_kept]
            files.replace_file(table, msgspec.json.Encoder().encode_lines(rows))
    _remove_steps_after(last_kept, folder.rollouts, r"step_(\d+)\.jsonl")
    _remove_steps_after(last_kept, folder.validation, r"step_(\d+)\.jsonl")
    _remove_steps_after(last_kept, folder.tokens, r"step_(\d+)\.safetensors")
    _remove_steps_after(last_kept, folder.adapters, r"step_(\d+)")
    _remove_steps_after(last_kept, folder.eval_rollouts, r".*-(?:train|eval)-step_(\d+)\.jsonl")
    # A source is named by its first step.
    _remove_steps_after(step + 1, folder.sources, r"(?:env\.\d+\.)?(?:loss|advantage|optimizer)-step_(\d+)\.py")


@contextmanager
def undone_on_early_failure(folder: RunFolder, step: int, old_config: str, was_complete: bool) -> Iterator[None]:
    """A resume that fails before its first step gives the run its settings and its `final/` back."""
    try:
        yield
    except BaseException as error:
        with suppress(OSError):
            if history.last_step(folder) <= step:
                if was_complete and not folder.final.exists():
                    _former_final(folder, step).rename(folder.final)
                if was_complete or isinstance(error, InputError):
                    write_config(folder.config, old_config)
        raise


def clear_unfinished(folder: RunFolder) -> None:
    """Deletes the hidden files and folders that were still being written."""
    for path in [*folder.path.glob(".*.partial"), *folder.path.glob("*/.*.partial")]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def release_weights(folder: RunFolder, addresses: Iterable[str | None]) -> None:
    """Deletes the published versions, after unloading them from the servers that live on."""
    names = {path.name for path in folder.published()}
    for address in addresses:
        if address and names:
            with suppress(InferenceError, TimeoutError):
                asyncio.run(_unload(address, names))
    for path in folder.published():
        shutil.rmtree(path, ignore_errors=True)
    folder.weights.mkdir(exist_ok=True)


async def _unload(address: str, names: Collection[str]) -> None:
    async with asyncio.timeout(UNLOAD_SECONDS), InferenceClient(address) as client:
        for model in await client.models():
            if model["id"] in names:
                await client.unload_adapter(model["id"])


def _former_final(folder: RunFolder, step: int) -> Path:
    return folder.adapters / f"final-step_{step}"


def _move(source: Path, target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    source.rename(target)


def _remove_steps_after(last_kept: int, parent: Path, pattern: str) -> None:
    """Only what has exactly such a name is Tercet's. A user may have put a copy beside it."""
    for path in list(parent.glob("*step_*")):
        match = re.fullmatch(pattern, path.name)
        if match and int(match[1]) > last_kept:
            files.remove(path)
