"""What the launcher has decided beyond the config. Every service reads it from the file that is its first argument."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from rl_core import files
from rl_core.errors import InputError
from rl_core.network.heartbeat import HeartbeatReader, MachineStatus
from rl_core.run.checkpoints import BaseIdentity
from rl_core.run.folder import RunFolder
from rl_core.sizes import Dtype, Sizes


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
    base: BaseIdentity = BaseIdentity("", "")
    step: int = 0  # of the checkpoint that the trainer and the orchestrator start from
    restarted: bool = False  # after a failure, and not by the user
    # With several machines:
    machine: str = ""  # this one's name; empty for the orchestrator's
    attempt: str = ""  # new whenever the trainer and the orchestrator start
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
        return self.folder.cluster / f"ranks-{self.attempt}" if self.channels else Path(self.socket_dir, "ranks")

    def find_servers(self) -> Callable[[], list[str]]:
        """A function that gives the replicas' addresses. Those on other machines may come and go."""
        board = HeartbeatReader(self.folder.cluster, "inference-*", MachineStatus)

        def find() -> list[str]:
            if self.servers or not self.channels:
                return list(self.servers.values())
            board.read()
            return [url for report in board.alive().values() for url in report.servers]

        return find
