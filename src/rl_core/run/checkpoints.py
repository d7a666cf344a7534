"""A checkpoint on the disk: how it is sealed, checked and chosen, and which ones are kept.

The trainer and the orchestrator each write their files into a hidden folder. Sealing lists them with their hashes,
and only then gives the folder its name.
"""

import hashlib
import shutil
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from rl_core import files
from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.run.folder import RunFolder, SplitRule

FORMAT = 1
MANIFEST, CONFIG = "checkpoint.json", "config.toml"
ORIGIN = "tercet_origin.json"  # beside weights that are no checkpoint
STATE, OPTIMIZER = "orchestrator.json", "optimizer-"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


class DamagedCheckpoint(InputError):
    pass


class BaseIdentity(msgspec.Struct, frozen=True):
    """The model that training began with. An adapter's checkpoint lacks it, so it must be told from any other."""

    folder: str
    fingerprint: str
    multimodal: bool = False


class Manifest(msgspec.Struct):
    format: int
    step: int
    base: BaseIdentity
    sha256: dict[str, str]  # by file


class Checkpoint:
    def __init__(self, path: Path) -> None:
        """Checks every file."""
        try:
            stored = msgspec.json.decode((path / MANIFEST).read_bytes(), type=dict[str, Any])
            if stored["format"] != FORMAT:
                raise InputError(f"{path} is in format {stored['format']}, and this Tercet reads {FORMAT}. Upgrade it.")
            manifest = msgspec.convert(stored, Manifest)
            for name, digest in manifest.sha256.items():
                if _digest(path / name) != digest:
                    raise DamagedCheckpoint(f"{path} is damaged: {name} is not as it was written.")
        except FileNotFoundError as error:
            raise DamagedCheckpoint(f"{path} is damaged: {Path(error.filename).name} is missing.") from None
        except (msgspec.DecodeError, UnicodeError, KeyError):
            raise DamagedCheckpoint(f"{path} is damaged: {MANIFEST} is not as it was written.") from None
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}.") from None
        self.path, self.step, self.base = path, manifest.step, manifest.base

    @property
    def config(self) -> Config:
        return RunFolder(self.path).read_config()


def commit(path: Path, step: int, base: BaseIdentity, config: Config) -> None:
    made = files.partial(path)
    (made / CONFIG).write_text(config.to_toml(to_pass_on=True), encoding="utf-8")
    digests = {str(file.relative_to(made)): _digest(file) for file in sorted(made.rglob("*")) if file.is_file()}
    (made / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(Manifest(FORMAT, step, base, digests))))
    files.commit(path)


def newest(folder: RunFolder, warn: Callable[[str], None]) -> Checkpoint | None:
    """The newest whole one. None if there is none at all."""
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
    """Records the base and the split beside weights. It has no path of this machine, since they may be passed on."""
    fields = msgspec.structs.asdict(base) | {"folder": ""} if base else {}
    (weights / ORIGIN).write_bytes(msgspec.json.encode(fields | {"split": split_rule}))


def read_base(weights: Path) -> BaseIdentity | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((weights / MANIFEST).read_bytes(), type=Manifest).base
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((weights / ORIGIN).read_bytes(), type=BaseIdentity)
    return None


def is_copy(folder: Path, checkpoint: Path) -> bool:
    """Whether it has the checkpoint's weights, by the hashes that the checkpoint lists."""
    listed = msgspec.json.decode((checkpoint / MANIFEST).read_bytes(), type=Manifest).sha256
    wanted = {name: digest for name, digest in listed.items() if _is_of_weights(name)}
    return all((folder / name).is_file() and _digest(folder / name) == digest for name, digest in wanted.items())


def prune(folder: Path, keep_last: int, spared: Collection[int | None] = ()) -> None:
    held = files.by_step(folder)
    for step in _all_but_the_last(held, keep_last):
        if step not in spared:
            files.remove(held[step])


def copy_weights(source: Path, target: Path) -> None:
    """An adapter or a whole model, without what else a checkpoint holds."""
    target.mkdir(parents=True, exist_ok=True)
    for path in source.iterdir():
        if path.is_file() and _is_of_weights(path.name):
            shutil.copyfile(path, target / path.name)


def tensor_files(model: Path) -> list[Path]:
    """Mistral's folders hold the weights a second time, in another format."""
    return sorted(path for path in model.glob("*.safetensors") if not path.name.startswith(("consolidated", OPTIMIZER)))


def _is_of_weights(name: str) -> bool:
    return name not in (MANIFEST, CONFIG, STATE) and not name.startswith(OPTIMIZER) and "/" not in name


def _all_but_the_last(steps: Iterable[int], count: int) -> list[int]:
    return [] if count < 0 else sorted(steps, reverse=True)[count:]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
