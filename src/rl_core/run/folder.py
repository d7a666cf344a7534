"""This module says where a run keeps each thing, and keeps two launches from writing into one folder."""

import re
import shutil
import time
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import msgspec
from filelock import FileLock, Timeout

from rl_core import files, secrets
from rl_core.config import Config
from rl_core.errors import InputError

FORMAT = 2
REAPING_SECONDS = 15  # the processes of a killed launcher have ended within this time

SplitRule = Literal["by-row", "drawn"]  # how held-out examples are chosen; see rl_envs/_data/splits.py
PUBLISHED_WEIGHTS = re.compile(r"\.?(policy|probe|adapter)-[0-9a-f-]+(\.partial)?")  # names under weights/


class Stamp(msgspec.Struct, forbid_unknown_fields=True):
    """The stamp is `run.json`, which marks a folder as a run of Tercet's."""

    format: int
    split: SplitRule = "drawn"  # which is the only rule of format 1


class RunFolder:
    """A run folder knows the path of everything that a run stores. Making one does not touch the disk."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.stamp = self.path / "run.json"
        self.config = self.path / "config.toml"
        self.metrics = self.path / "metrics.jsonl"
        self.evals = self.path / "evals.jsonl"
        self.eval_rollouts = self.path / "evals"
        self.validation = self.path / "validation"
        self.rollouts = self.path / "rollouts"
        self.tokens = self.path / "tokens"
        self.images = self.path / "images"
        self.weights = self.path / "weights"
        self.checkpoints = self.path / "checkpoints"
        self.adapters = self.path / "adapters"
        self.fingerprints = self.path / "fingerprints.jsonl"
        self.tracking = self.path / "wandb.json"
        self.sources = self.path / "sources"
        self.state = self.path / "state.json"
        self.job = self.path / "job.json"
        self.submitted = self.path / "submitted.toml"
        self.task = self.path / "task.json"  # only in the folder of a command that trains nothing, such as `rl eval`
        self.best_prompt = self.path / "system_prompt.txt"  # which `rl gepa` writes
        self.bundle = self.path / "bundle"
        self.cluster = self.path / "cluster"
        self.slurm = self.path / "slurm"
        self.final = self.path / "final"
        self.logs = self.path / "logs"
        self.events = self.logs / "events.jsonl"
        self.baselines = self.logs / "baselines.jsonl"
        self.job_lock = self.logs / ".job.lock"  # held by a background job, also while it is queued
        self.reaper_lock = self.logs / ".lock"  # held until the last process of a launch has ended

    @property
    def is_run(self) -> bool:
        """Tells whether Tercet wrote this folder. Other tools write a run.json too."""
        try:
            stored = msgspec.json.decode(self.stamp.read_bytes(), type=dict[str, object])
        except (OSError, ValueError):
            return False
        stored_format = stored.get("format")
        if isinstance(stored_format, int) and stored_format > FORMAT:
            # A later format may have more fields. It is a run all the same, which `check_format` refuses.
            return self.config.exists() and self.logs.exists()
        return stored_format in (1, 2) and stored.keys() <= {"format", "split"}

    def read_stamp(self) -> Stamp:
        try:
            stamp = msgspec.json.decode(self.stamp.read_bytes(), type=Stamp)
        except (OSError, ValueError):
            stamp = None
        if not stamp or stamp.format > FORMAT:
            raise InputError(f"{self.stamp} does not say format 1 or 2. If a later Tercet wrote it, upgrade.")
        return stamp

    def split_rule(self) -> SplitRule:
        return self.read_stamp().split

    def published(self) -> list[Path]:
        """Returns what Tercet has put under weights/, and nothing that a user has."""
        return [path for path in self.weights.glob("*") if PUBLISHED_WEIGHTS.fullmatch(path.name)]

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step_{step}"

    def validation_file(self, step: int) -> Path:
        return self.validation / f"step_{step}.jsonl"

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"

    def events_of(self, machine: str) -> Path:
        """Returns a machine's events file. Each has its own, since machines cannot append to one file over NFS."""
        return self.logs / f"events-{machine}.jsonl" if machine else self.events

    def read_config(self, path: Path | None = None) -> Config:
        path = path or self.config
        try:
            return Config.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
        except (OSError, ValueError):
            raise InputError(f"{path} is no valid config. See why with: rl config @ {path}") from None

    def save_source(self, kind: str, first_step: int, text: str) -> bool:
        """Stores the source of a loss or an advantage if it is new, and tells whether it replaces another."""
        self.sources.mkdir(exist_ok=True)
        previous = None
        with suppress(InputError):
            previous = self.source_at(kind, first_step).read_text("utf-8")
        if text == previous:
            return False
        files.replace_file(self._source_path(kind, first_step), text.encode())
        return previous is not None

    def source_at(self, kind: str, step: int) -> Path:
        """Returns the copy of the loss's or the advantage's file that was in use at that step."""
        for first_step in range(step, 0, -1):
            path = self._source_path(kind, first_step)
            if path.exists():
                return path
        raise InputError(f"{self.sources} holds no {kind} for step {step}.")

    def _source_path(self, kind: str, first_step: int) -> Path:
        return self.sources / f"{kind}-step_{first_step}.py"

    def check_free(self) -> None:
        """Raises unless the folder is new, is empty, or holds a run that ended before its first batch."""
        check_outside_runs(self.path, "--output-dir")
        if not self.path.exists():
            return
        if self.path.is_dir() and not any(self.path.iterdir()):
            return
        if not self.is_run:
            raise InputError(f"output_dir {self.path} already holds other files. Choose a new --output-dir.")
        with self.locked():
            has_results = self._has_trained() or self._has_evaluated()
        if files.by_step(self.checkpoints):
            raise InputError(
                f"output_dir {self.path} already holds a run. Continue it with --resume, or choose a new --output-dir."
            )
        if has_results:
            raise InputError(f"output_dir {self.path} already holds a run. Choose a new --output-dir.")

    def _has_trained(self) -> bool:
        return any(files.read_rows(self.metrics)) or self.final.exists() or any(self.rollouts.glob("*"))

    def _has_evaluated(self) -> bool:
        # A training run's baseline alone is not worth keeping. `rl eval` has no baseline, so all of its files count.
        pattern = "*-eval-step_*" if self.baselines.exists() else "*"
        return any(self.eval_rollouts.glob(pattern))

    def mark(self, split_rule: SplitRule = "by-row") -> None:
        """Creates the folder, and writes the stamp that makes it a run's."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.stamp.write_bytes(msgspec.json.encode(Stamp(FORMAT, split_rule)) + b"\n")
        except OSError as error:
            raise _unwritable(error, self.path) from None

    def check_format(self) -> None:
        """Raises if this version of Tercet cannot read the folder."""
        self.read_stamp()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other launches out while the block lasts."""
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(blocking=False)
            self._wait_for_earlier_launch()
        except Timeout:
            lock.release()
            raise InputError(
                f"output_dir {self.path} is in use by a live run. Stop that, or choose a new --output-dir."
            ) from None
        except OSError as error:
            lock.release()
            raise _unwritable(error, self.path) from None
        try:
            yield
        finally:
            lock.release()

    def _wait_for_earlier_launch(self) -> None:
        """Waits for the processes of a launcher that was killed, which outlive it for a moment."""
        if self.reaper_lock.exists():
            with FileLock(self.reaper_lock, timeout=REAPING_SECONDS):
                pass

    def lay_out(self, config: Config) -> None:
        """Creates the inner folders, and stores the config."""
        for inner in (self.logs, self.rollouts, self.tokens, self.weights, self.checkpoints):
            inner.mkdir(exist_ok=True)
        # Without output_dir, running the saved config again makes a new folder.
        write_config(self.config, config.model_copy(update={"output_dir": None}).to_toml())


def write_config(path: Path, text: str) -> None:
    """Writes a config. If a credential was typed into it, only the file's owner may read it."""
    if any(secrets.literals(tomllib.loads(text))):
        files.partial(path).touch(0o600)
    files.replace_file(path, text.encode())


def check_outside_runs(path: Path, flag: str) -> None:
    """Raises if the path lies in one of a run's own places, since the run clears and rewrites those."""
    path = path.resolve()
    for run in map(RunFolder, path.parents):
        places = [place for place in vars(run).values() if place != run.path]
        if any(path.is_relative_to(place) for place in places) and run.is_run:
            raise InputError(f"{path} is a place that the run {run.path} writes and clears. Choose another {flag}.")


@contextmanager
def claim(config: Config, split_rule: SplitRule = "by-row") -> Iterator[RunFolder]:
    """Lays out a new run's folder, and keeps other launches out of it while the block lasts."""
    try:
        if config.output_dir:
            folder = RunFolder(Path(config.output_dir).expanduser().absolute())
        else:
            folder = RunFolder(new_folder(config))
        folder.check_free()
        folder.path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable(error, config.output_dir) from None
    with folder.locked():
        folder.mark(split_rule)
        for path in folder.published():  # a start that failed may have left these
            shutil.rmtree(path, ignore_errors=True)
        for path in (folder.evals, folder.metrics, folder.tracking, folder.fingerprints, folder.task):
            path.unlink(missing_ok=True)
        folder.lay_out(config)
        yield folder


def _unwritable(error: OSError, path: object) -> InputError:
    return InputError(f"cannot write to {error.filename or path}: {error.strerror}. Choose another --output-dir.")


def run_name(config: Config) -> str:
    """Returns the word with which the name of a default run folder starts."""
    if config.name:
        name = config.name
    elif config.is_sft:
        name = "sft"
    else:
        name = Path(config.env[0].label).stem
    safe_name = re.sub(r"[^\w.]+", "-", name).strip("-.")
    return safe_name[:60] or "run"


def new_folder(config: Config, prefix: str = "") -> Path:
    """Creates outputs/NAME-DATE-TIME. If that exists, the name ends in -2, -3 and so on."""
    name = f"{prefix}{run_name(config)}-{time.strftime('%Y%m%d-%H%M%S')}"
    path = Path("outputs", name).absolute()
    attempt = 1
    while True:
        try:
            path.mkdir(parents=True)
            return path
        except FileExistsError:
            attempt += 1
            path = path.with_name(f"{name}-{attempt}")
