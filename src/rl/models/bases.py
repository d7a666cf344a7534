"""Finds out which base model an adapter was trained on, so that it is never put on another."""

from pathlib import Path

from rl.models.find_weights import StoredAdapter, run_of
from rl.models.model_info import fetch_folder, fingerprint, local_folder
from rl_core import files
from rl_core.errors import InputError
from rl_core.run import checkpoints
from rl_core.run.checkpoints import BaseIdentity


def recorded_base(weights: Path) -> BaseIdentity | None:
    """What Tercet noted beside the weights, or elsewhere in their run. None for an adapter from another tool."""
    run = run_of(weights)
    for folder in [*files.by_step(run.checkpoints).values(), run.final, weights] if run else [weights]:
        if base := checkpoints.read_base(folder):
            return base
    return None


def base_name(adapter: StoredAdapter) -> str:
    """The base that the adapter names. If that has changed since training, the files that it was trained on."""
    base, named = recorded_base(adapter.folder), local_folder(adapter.base)
    if not (base and base.folder and Path(base.folder).is_dir()) or (named and fingerprint(named) == base.fingerprint):
        return adapter.base
    return base.folder


def base_folder(adapter: StoredAdapter, with_code: bool) -> Path:
    check_base(adapter, adapter.base, folder := fetch_folder(base_name(adapter), with_code=with_code))
    return folder


def check_base(adapter: StoredAdapter, model: str, folder: Path) -> None:
    """`folder` holds the files of `model`. Models of one shape would take each other's adapters without complaint."""
    if base := recorded_base(adapter.folder):
        expected: str | None = base.fingerprint
    elif adapter.base == model:
        return
    else:
        named = local_folder(adapter.base)
        expected = fingerprint(named) if named else None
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
