"""Finds out which base model an adapter was trained on, so that it is never put on another."""

from pathlib import Path

from rl.models.find_weights import StoredAdapter, run_of
from rl.models.hub import fetch_folder, local_folder
from rl.models.model_info import fingerprint
from rl_core import files
from rl_core.errors import InputError
from rl_core.run import checkpoints
from rl_core.run.checkpoints import BaseIdentity


def recorded_base(weights: Path) -> BaseIdentity | None:
    """Returns the base that Tercet noted beside the weights or elsewhere in their run. Other tools note none."""
    folders = [weights]
    run = run_of(weights)
    if run:
        folders = [*files.by_step(run.checkpoints).values(), run.final, weights]
    for folder in folders:
        base = checkpoints.read_base(folder)
        if base:
            return base
    return None


def base_name(adapter: StoredAdapter) -> str:
    """Returns the base that the adapter names. If that has changed, it returns the folder that it was trained on."""
    recorded = recorded_base(adapter.folder)
    if recorded is None or not recorded.folder or not Path(recorded.folder).is_dir():
        return adapter.base
    if _local_fingerprint(adapter.base) == recorded.fingerprint:
        return adapter.base
    return recorded.folder


def base_folder(adapter: StoredAdapter, with_code: bool) -> Path:
    """Fetches the adapter's base model, checks that it is the right one, and returns its folder."""
    folder = fetch_folder(base_name(adapter), with_code=with_code)
    check_base(adapter, adapter.base, folder)
    return folder


def check_base(adapter: StoredAdapter, model: str, folder: Path) -> None:
    """Raises unless the adapter was trained on `model`, whose files are in `folder`.

    Models of one shape would otherwise take each other's adapters without complaint.
    """
    recorded = recorded_base(adapter.folder)
    if recorded is None and adapter.base == model:
        return
    expected = recorded.fingerprint if recorded else _local_fingerprint(adapter.base)
    if expected is None:
        raise InputError(
            f'{adapter.folder} is an adapter for "{adapter.base}", not for "{model}". Use that model. If the two are '
            f"the same, put this one's name under base_model_name_or_path in its {checkpoints.ADAPTER_CONFIG}."
        )
    if expected != fingerprint(folder):
        raise InputError(
            f"the base model in {folder} is not the one that {adapter.folder} was trained on, "
            f'which was "{adapter.base}" as it was then.'
        )


def _local_fingerprint(model: str) -> str | None:
    folder = local_folder(model)
    return fingerprint(folder) if folder else None
