"""How a service starts and ends: it reads what the launcher decided, and reports why it failed."""

import errno
import gc
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from rl_core import files
from rl_core.config import Config
from rl_core.errors import ExplainedError, InputError, NothingToLearn, RunError
from rl_core.events import Kind, Reporter
from rl_core.network.heartbeat import Board, Report
from rl_core.run.checkpoints import Base
from rl_core.run.folder import RunFolder

# What the plan and the services must count alike.
CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**26}  # how many logits exist at once
SHARED_TOKEN_WEIGHT = 0.1  # of a token of the budget: each branch of a tree keeps a copy of its ancestors' keys
PREFILL_TOKENS = 1024  # in one pass of the embedded engine
GRAPHS_KEPT = 8  # each with its logits

Dtype = Literal["bfloat16", "float16", "float32"]

DISK_FULL = errno.ENOSPC  # as an exit status, since nothing can then be reported through a file
EXPLAINED: dict[Kind, type] = {"bad_input": InputError, "stopped": NothingToLearn, "failure": RunError}


class Sizes(msgspec.Struct, frozen=True):
    """What the plan chose, so that everything fits in memory."""

    micro_batch_tokens: int = 0
    recomputed_blocks: int = 0
    shard_base: bool = False
    requests: int = 0  # that inference works on at once
    cache_bytes: int = 0  # of keys and values
    shared_cores: int = 0  # that either service may use while the other is idle; 0 if they don't share


class Launch(msgspec.Struct):
    """What the launcher found out about this machine, beyond the config."""

    run_dir: str
    model_dir: str
    socket_dir: str  # private to the user, and unique to this launch
    servers: dict[str, str]  # of each replica by name: a URL, or the path of a Unix socket
    inference_device: str
    trainer_device: str
    dtype: Dtype
    sizes: Sizes
    dry_run: bool = False
    start_from: str = ""  # the folder of an adapter, or without LoRA of a model
    frozen_experts: bool = False  # they neither train nor travel
    base: Base = Base("", "")
    step: int = 0  # of the checkpoint that the trainer and the orchestrator start from
    restarted: bool = False  # after a failure, and not by the user
    # With several machines:
    machine: str = ""  # this one's name; empty for the orchestrator's
    generation: str = ""  # new whenever the trainer and the orchestrator start
    channels: dict[str, str] = {}  # the orchestrator's TCP addresses
    first_rank: int = 0  # of this machine
    world_size: int = 0
    # For `rl eval`:
    adapter: str = ""  # a folder under weights/
    endpoint: str = ""  # an OpenAI-compatible URL, in place of the inference server
    api_key_var: str = ""
    split: Literal["train", "eval"] = "eval"  # whose examples are evaluated

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.run_dir)

    @property
    def file(self) -> Path:
        """Where this is stored. It is every service's first argument."""
        return Path(self.socket_dir, "launch.json")

    def save(self) -> None:
        files.replace_file(self.file, msgspec.json.encode(self))

    def saved_source(self, kind: str) -> str | None:
        """A restart goes on with the loss or the advantage that was in use, even if its file was edited since."""
        with suppress(InputError):
            return self.folder.source_at(kind, self.step + 1).read_text("utf-8") if self.restarted else None
        return None

    def address(self, peer: str) -> str:
        """Where the orchestrator listens for `peer`."""
        return self.channels.get(peer) or f"ipc://{self.socket_dir}/{peer}"

    @property
    def meeting_file(self) -> Path:
        """Where the ranks find each other."""
        return self.folder.cluster / f"ranks-{self.generation}" if self.channels else Path(self.socket_dir, "ranks")

    def find_servers(self) -> Callable[[], list[str]]:
        """A function that gives the replicas' addresses. Those on other machines may come and go."""
        board = Board(self.folder.cluster, "inference-*", Report)

        def find() -> list[str]:
            if self.servers or not self.channels:
                return list(self.servers.values())
            board.read()
            return [url for report in board.alive().values() for url in report.servers]

        return find


def run_service(name: str, main: Callable[[Config, Launch, Reporter], None]) -> None:
    """Runs `main` in a process whose first argument is the launch file."""
    gc.freeze()  # what the imports made is never searched again
    gc.enable()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    launch = msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=Launch)
    config = launch.folder.read_config().with_secrets()
    reporter = Reporter(launch.folder.events_of(launch.machine), name)
    try:
        main(config, launch, reporter)
    except Exception as caught:
        error: BaseException = caught
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if is_disk_full(error) and not isinstance(error, RunError | InputError):
            os._exit(DISK_FULL)
        if isinstance(error, ValueError) and "trust_remote_code=True" in str(error):  # as transformers puts it
            error = InputError(f'"{config.model}" needs its own code. If you trust it, set trust_remote_code = true.')
        kind: Kind = next((kind for kind, explained in EXPLAINED.items() if isinstance(error, explained)), "crash")
        if isinstance(error, ExplainedError):
            reporter.write(kind, error.message.strip(), follow_up=error.follow_up)
        else:
            reporter.write(kind, "".join(traceback.format_exception(error)).strip())
        traceback.print_exc()
        sys.exit(2 if isinstance(error, InputError) else 1)


def is_disk_full(error: BaseException) -> bool:
    """By its text, since safetensors raises no OSError."""
    return any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT))


def describe_exit(status: int, log: Path) -> str:
    """Why a process that reported nothing has ended, from its exit status and its log."""
    how = f"exited with status {status}" if status >= 0 else f"was killed by {signal.Signals(-status).name}"
    quoted, hint = quote_log(log), "which often means that the machine ran out of memory"
    if status > 0 and "Signal 9 (SIGKILL) received" in quoted:  # as torchrun puts it
        return f"lost a rank to SIGKILL, {hint}. Its log is {log}"
    return f"{how}{f', {hint}' * (status == -signal.SIGKILL)}. {quoted}"


def quote_log(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 2**20))
        lines = [line[:400] for line in file.read().decode(errors="replace").splitlines() if line.strip()]
    # vLLM ends with a generic error; the cause is the first one, far above.
    causes = [line for line in lines[-1000:-15] if "Error: " in line and " WARNING " not in line][:3]
    return "\n".join([f"From {log}:", *causes, *(["..."] if causes else []), *lines[-15:]])
