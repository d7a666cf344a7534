"""Where a run keeps things, and who may write there."""

import re
import shutil
import time
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Literal

import msgspec
from filelock import FileLock, Timeout

from rl_core import files, secrets
from rl_core.config import Config
from rl_core.errors import InputError

FORMAT = 2
REAPING_SECONDS = 15  # within which the processes of a killed launcher have ended


SplitRule = Literal["by-row", "drawn"]  # see rl_envs/_splits.py
OWN_WEIGHTS = re.compile(r"\.?(policy|probe|adapter)-[0-9a-f-]+(\.partial)?")


class Stamp(msgspec.Struct, forbid_unknown_fields=True):
    format: int
    split: SplitRule = "drawn"  # which is the only rule of format 1


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.stamp = self.path / "run.json"
        self.config = self.path / "config.toml"
        self.metrics = self.path / "metrics.jsonl"
        self.evals = self.path / "evals.jsonl"
        self.eval_rollouts = self.path / "evals"
        self.rollouts = self.path / "rollouts"
        self.tokens = self.path / "tokens"
        self.weights = self.path / "weights"
        self.checkpoints = self.path / "checkpoints"
        self.adapters = self.path / "adapters"
        self.fingerprints = self.path / "fingerprints.jsonl"
        self.tracking = self.path / "wandb.json"
        self.sources = self.path / "sources"
        self.state = self.path / "state.json"
        self.job = self.path / "job.json"
        self.submitted = self.path / "submitted.toml"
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
        """Other tools write a run.json too. A later format may have more fields, and `check_format` refuses it."""
        try:
            stored = msgspec.json.decode(self.stamp.read_bytes(), type=dict[str, object])
        except (OSError, ValueError):
            return False
        stated = stored.get("format")
        is_later = isinstance(stated, int) and stated > FORMAT and self.config.exists() and self.logs.exists()
        return is_later or (stated in (1, 2) and stored.keys() <= {"format", "split"})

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
        """What Tercet has put under weights/."""
        return [path for path in self.weights.glob("*") if OWN_WEIGHTS.fullmatch(path.name)]

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step_{step}"

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"

    def events_of(self, machine: str) -> Path:
        """Machines cannot append to one file over NFS, so each has its own."""
        return self.logs / f"events-{machine}.jsonl" if machine else self.events

    def read_config(self, path: Path | None = None) -> Config:
        path = path or self.config
        try:
            return Config.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
        except (OSError, ValueError):
            raise InputError(f"{path} is no valid config. See why with: rl config @ {path}") from None

    def save_source(self, kind: str, first_step: int, text: str) -> bool:
        """Returns whether it replaces another text. The same text as before is not stored again."""
        self.sources.mkdir(exist_ok=True)
        before = None
        with suppress(InputError):
            before = self.source_at(kind, first_step).read_text("utf-8")
        if text != before:
            files.replace_file(self.sources / f"{kind}-step_{first_step}.py", text.encode())
        return before not in (None, text)

    def source_at(self, kind: str, step: int) -> Path:
        """The copy of the loss's or the advantage's file that was in use at that step."""
        saved = (self.sources / f"{kind}-step_{first}.py" for first in range(step, 0, -1))
        if not (path := next(filter(Path.exists, saved), None)):
            raise InputError(f"{self.sources} holds no {kind} for step {step}.")
        return path

    def check_free(self) -> None:
        """Only a new folder, an empty one, or a run that ended before its first batch may be trained into."""
        check_outside_runs(self.path, "--output-dir")
        if not self.path.exists() or (self.path.is_dir() and not any(self.path.iterdir())):
            return
        if not self.is_run:
            raise InputError(f"output_dir {self.path} already holds other files. Choose a new --output-dir.")
        with self.locked():
            # A training run's baseline alone is not worth keeping. `rl eval` has no baseline.
            evaluated = any(self.eval_rollouts.glob("*-eval-step_*" if self.baselines.exists() else "*"))
            trained = any(files.read_rows(self.metrics)) or self.final.exists() or any(self.rollouts.glob("*"))
        if files.by_step(self.checkpoints):
            raise InputError(
                f"output_dir {self.path} already holds a run. Continue it with --resume, or choose a new --output-dir."
            )
        if trained or evaluated:
            raise InputError(f"output_dir {self.path} already holds a run. Choose a new --output-dir.")

    def mark(self, split_rule: SplitRule = "by-row") -> None:
        """Makes it a run's folder."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.stamp.write_bytes(msgspec.json.encode(Stamp(FORMAT, split_rule)) + b"\n")
        except OSError as error:
            raise _unwritable(error, self.path) from None

    def check_format(self) -> None:
        self.read_stamp()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other launches out while the block lasts."""
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(blocking=False)
            if self.reaper_lock.exists():
                with FileLock(self.reaper_lock, timeout=REAPING_SECONDS):
                    pass
        except OSError as error:
            lock.release()
            if isinstance(error, Timeout):
                raise InputError(
                    f"output_dir {self.path} is in use by a live run. Stop that, or choose a new --output-dir."
                ) from None
            raise _unwritable(error, self.path) from None
        try:
            yield
        finally:
            lock.release()

    def lay_out(self, config: Config) -> None:
        for inner in (self.logs, self.rollouts, self.tokens, self.weights, self.checkpoints):
            inner.mkdir(exist_ok=True)
        # Without output_dir, running the saved config again makes a new folder.
        write_config(self.config, config.model_copy(update={"output_dir": None}).to_toml())


def write_config(path: Path, text: str) -> None:
    """Only its owner may read a config into which a credential was typed."""
    if any(secrets.literals(tomllib.loads(text))):
        files.partial(path).touch(0o600)
    files.replace_file(path, text.encode())


def check_outside_runs(path: Path, flag: str) -> None:
    """A run clears and rewrites its own folders, so nothing else may be put there."""
    path = path.resolve()
    for run in map(RunFolder, path.parents):
        own = [each for each in vars(run).values() if each != run.path]
        if any(path.is_relative_to(each) for each in own) and run.is_run:
            raise InputError(f"{path} is a place that the run {run.path} writes and clears. Choose another {flag}.")


@contextmanager
def claim(config: Config, split_rule: SplitRule = "by-row") -> Iterator[RunFolder]:
    """Lays out a new run's folder, and keeps other launches out of it while the block lasts."""
    try:
        folder = RunFolder(Path(config.output_dir).expanduser().absolute() if config.output_dir else new_folder(config))
        folder.check_free()
        folder.path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable(error, config.output_dir) from None
    with folder.locked():
        folder.mark(split_rule)
        for path in folder.published():  # of a start that failed
            shutil.rmtree(path, ignore_errors=True)
        for path in (folder.evals, folder.metrics, folder.tracking, folder.fingerprints):
            path.unlink(missing_ok=True)
        folder.lay_out(config)
        yield folder


def _unwritable(error: OSError, path: object) -> InputError:
    return InputError(f"cannot write to {error.filename or path}: {error.strerror}. Choose another --output-dir.")


def run_name(config: Config) -> str:
    """What a default folder's name starts with."""
    name = config.name or ("sft" if config.is_sft else Path(config.env[0].label).stem)
    return re.sub(r"[^\w.]+", "-", name).strip("-.")[:60] or "run"


def new_folder(config: Config, prefix: str = "") -> Path:
    first = Path("outputs", f"{prefix}{run_name(config)}-{time.strftime('%Y%m%d-%H%M%S')}").absolute()
    path = first
    for attempt in count(2):
        try:
            path.mkdir(parents=True)
            break
        except FileExistsError:
            path = first.with_name(f"{first.name}-{attempt}")
    return path
