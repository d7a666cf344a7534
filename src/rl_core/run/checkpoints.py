"""This module commits checkpoints to the disk, verifies them, and chooses which to resume from and which to keep.

The trainer and the orchestrator each write their files into a hidden folder. `commit` lists those files with their
hashes in a manifest, and only then gives the folder its name.
"""

import hashlib
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from rl_core import files
from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.run.folder import RunFolder, SplitRule

FORMAT = 1
MANIFEST = "checkpoint.json"
CONFIG = "config.toml"
STATE = "orchestrator.json"
OPTIMIZER = "optimizer-"  # the names of the optimizer's files start with this
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ORIGIN = "tercet_origin.json"  # this stands beside weights that are no checkpoint, and names their base model


class DamagedCheckpoint(InputError):
    """A file of a checkpoint is missing, or is not as it was written."""


class BaseIdentity(msgspec.Struct, frozen=True):
    """This identifies the model that training began with, whose weights an adapter's checkpoint does not hold."""

    folder: str
    fingerprint: str
    multimodal: bool = False


class Manifest(msgspec.Struct):
    format: int
    step: int
    base: BaseIdentity
    sha256: dict[str, str]  # by file


class Checkpoint:
    """A checkpoint is a folder whose files all match its manifest. Making one verifies that."""

    def __init__(self, path: Path) -> None:
        try:
            manifest = _verify(path)
        except FileNotFoundError as error:
            raise DamagedCheckpoint(f"{path} is damaged: {Path(error.filename).name} is missing.") from None
        except (msgspec.DecodeError, UnicodeError, KeyError):
            raise DamagedCheckpoint(f"{path} is damaged: {MANIFEST} is not as it was written.") from None
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}.") from None
        self.path = path
        self.step = manifest.step
        self.base = manifest.base

    @property
    def config(self) -> Config:
        return RunFolder(self.path).read_config()


def _verify(path: Path) -> Manifest:
    stored = msgspec.json.decode((path / MANIFEST).read_bytes(), type=dict[str, Any])
    if stored["format"] != FORMAT:
        raise InputError(f"{path} is in format {stored['format']}, and this Tercet reads {FORMAT}. Upgrade it.")
    manifest = msgspec.convert(stored, Manifest)
    for name, digest in manifest.sha256.items():
        if _sha256(path / name) != digest:
            raise DamagedCheckpoint(f"{path} is damaged: {name} is not as it was written.")
    return manifest


def commit(path: Path, step: int, base: BaseIdentity, config: Config) -> None:
    """Adds the config and the manifest to what was written under `files.partial(path)`, and renames that to `path`."""
    hidden = files.partial(path)
    (hidden / CONFIG).write_text(config.to_toml(to_pass_on=True), encoding="utf-8")
    digests = {}
    for file in sorted(hidden.rglob("*")):
        if file.is_file():
            digests[str(file.relative_to(hidden))] = _sha256(file)
    manifest = msgspec.json.encode(Manifest(FORMAT, step, base, digests))
    (hidden / MANIFEST).write_bytes(msgspec.json.format(manifest))
    files.commit(path)


def newest(folder: RunFolder, warn: Callable[[str], None]) -> Checkpoint | None:
    """Returns the newest checkpoint that is undamaged, or None if the run has no checkpoint at all."""
    faults: list[str] = []
    for path in reversed(files.by_step(folder.checkpoints).values()):
        try:
            checkpoint = Checkpoint(path)
        except DamagedCheckpoint as error:
            faults.append(str(error))
            continue
        for fault in faults:
            warn(f"{fault} An earlier checkpoint is used.")
        return checkpoint
    if faults:
        raise DamagedCheckpoint("\n".join(["no checkpoint is whole.", *faults]))
    return None


def note_origin(weights: Path, base: BaseIdentity | None, split_rule: SplitRule) -> None:
    """Records the base model and the split rule beside weights."""
    origin: dict[str, Any] = {}
    if base:
        origin = msgspec.structs.asdict(base)
        origin["folder"] = ""  # the weights may be passed on, so they name no path of this machine
    origin["split"] = split_rule
    (weights / ORIGIN).write_bytes(msgspec.json.encode(origin))


def read_base(weights: Path) -> BaseIdentity | None:
    """Returns the model that these weights were trained from, if Tercet wrote them."""
    with suppress(OSError, msgspec.DecodeError):
        return _read_manifest(weights).base
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((weights / ORIGIN).read_bytes(), type=BaseIdentity)
    return None


def is_copy(folder: Path, checkpoint: Path) -> bool:
    """Tells whether the folder holds the checkpoint's weights, by the hashes that the checkpoint lists."""
    for name, digest in _read_manifest(checkpoint).sha256.items():
        if not _belongs_to_weights(name):
            continue
        file = folder / name
        if not file.is_file() or _sha256(file) != digest:
            return False
    return True


def prune(folder: Path, keep_last: int, spared: Collection[int | None] = ()) -> None:
    """Deletes the folder's step_N entries, except the newest `keep_last` and the spared ones. -1 keeps all."""
    if keep_last < 0:
        return
    paths = files.by_step(folder)
    newest_first = sorted(paths, reverse=True)
    for step in newest_first[keep_last:]:
        if step not in spared:
            files.remove(paths[step])


def copy_weights(source: Path, target: Path) -> None:
    """Copies an adapter or a full model, without the other files of a checkpoint."""
    target.mkdir(parents=True, exist_ok=True)
    for path in source.iterdir():
        if path.is_file() and _belongs_to_weights(path.name):
            shutil.copyfile(path, target / path.name)


def tensor_files(model: Path) -> list[Path]:
    """Returns the safetensors files that hold a model's weights."""
    # Mistral's folders hold the weights a second time, in another format, as consolidated*.safetensors.
    return sorted(path for path in model.glob("*.safetensors") if not path.name.startswith(("consolidated", OPTIMIZER)))


def _read_manifest(checkpoint: Path) -> Manifest:
    return msgspec.json.decode((checkpoint / MANIFEST).read_bytes(), type=Manifest)


def _belongs_to_weights(name: str) -> bool:
    return name not in (MANIFEST, CONFIG, STATE) and not name.startswith(OPTIMIZER) and "/" not in name


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
