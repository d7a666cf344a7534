"""A launch holds what the launcher has decided beyond the config. Each service reads it from its first argument."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec

from rl_core import files
from rl_core.config import Config, Lora
from rl_core.errors import InputError
from rl_core.model.setup import ModelSetup
from rl_core.network.heartbeat import HeartbeatReader, MachineStatus
from rl_core.run.checkpoints import BaseIdentity
from rl_core.run.folder import RunFolder
from rl_core.sizes import Dtype, Sizes

TEACHER = "teacher"  # the name of its service


class EvalTask(msgspec.Struct, frozen=True):
    """What `rl eval` evaluates. The defaults are those of the evals within a training run."""

    split: Literal["train", "eval"] = "eval"  # whose examples are evaluated
    adapter: str = ""  # a folder under weights/
    endpoint: str = ""  # an OpenAI-compatible URL, which takes the place of the inference server
    api_key_var: str = ""  # the variable that holds the endpoint's key


class TeacherLaunch(msgspec.Struct, frozen=True):
    """Describes the server that the run starts for its teacher."""

    model_dir: str
    max_seq_len: int
    device: str
    dtype: Dtype
    sizes: Sizes
    setup: ModelSetup = ModelSetup()
    adapter_dir: str = ""  # if the teacher is an adapter on that model
    rank: int = 1  # of that adapter
    adapted_layers: list[str] = []  # the last parts of their names


class Launch(msgspec.Struct):
    """Tells the services of one machine where things are, on which devices they run, and where training begins."""

    run_dir: str
    model_dir: str
    socket_dir: str  # private to the user, and unique to this launch
    servers: dict[str, str]  # the address of each replica, by its name: a URL, or the path of a Unix socket
    inference_device: str
    trainer_device: str
    dtype: Dtype
    sizes: Sizes
    setup: ModelSetup = ModelSetup()
    dry_run: bool = False
    start_from: str = ""  # the folder of an adapter, or in a full fine-tune of a model
    frozen_experts: bool = False  # whether routed experts are neither trained nor sent to the servers
    base: BaseIdentity = BaseIdentity("", "")
    step: int = 0  # of the checkpoint that the trainer and the orchestrator start from
    restarted: bool = False  # whether this start follows a failure, and not the user's command
    attempt: str = ""  # a random id, which is new whenever the trainer and the orchestrator start
    eval_task: EvalTask = EvalTask()
    teacher: TeacherLaunch | None = None
    # A run that spans machines also has these:
    machine: str = ""  # this machine's name, which is empty for the orchestrator's
    channels: dict[str, str] = {}  # the orchestrator's TCP addresses
    first_rank: int = 0  # of this machine
    world_size: int = 0

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.run_dir)

    @property
    def file(self) -> Path:
        return Path(self.socket_dir, "launch.json")

    @property
    def teacher_dir(self) -> Path:
        """The private folder of the teacher's server."""
        return Path(self.socket_dir, "for-teacher")

    @property
    def teacher_address(self) -> str:
        return str(Path(self.socket_dir, TEACHER))

    def as_teacher(self, config: Config) -> tuple[Config, "Launch"]:
        """Returns the config and the launch with which an inference engine serves the teacher instead of the policy."""
        teacher = self.teacher
        assert teacher
        launch = msgspec.structs.replace(
            self,
            model_dir=teacher.model_dir,
            socket_dir=str(self.teacher_dir),
            servers={TEACHER: self.teacher_address},
            inference_device=teacher.device,
            dtype=teacher.dtype,
            sizes=teacher.sizes,
            setup=teacher.setup,
        )
        lora = Lora(r=teacher.rank, target_modules=teacher.adapted_layers or None)
        return config.as_teacher(TEACHER, teacher.max_seq_len, lora), launch

    @property
    def spans_machines(self) -> bool:
        return bool(self.channels)

    @property
    def rendezvous_file(self) -> Path:
        """The file through which the trainer's ranks find each other."""
        if self.spans_machines:
            return self.folder.cluster / f"ranks-{self.attempt}"
        return Path(self.socket_dir, "ranks")

    def save(self) -> None:
        files.replace_file(self.file, msgspec.json.encode(self))

    def saved_source(self, kind: str) -> str | None:
        """After a restart, returns the text of the loss or advantage that was in use. Its file may have been edited."""
        if not self.restarted:
            return None
        try:
            return self.folder.source_at(kind, self.step + 1).read_text("utf-8")
        except InputError:  # the run failed before it had stored one
            return None

    def address(self, channel: str) -> str:
        """Returns where the orchestrator listens for the channel "trainer" or "steps"."""
        return self.channels.get(channel) or f"ipc://{self.socket_dir}/{channel}"

    def server_finder(self) -> Callable[[], list[str]]:
        """Returns a function that lists the replicas' addresses. Those on other machines may come and go."""
        heartbeats = HeartbeatReader(self.folder.cluster, "inference-*", MachineStatus)

        def find() -> list[str]:
            if self.servers or not self.spans_machines:
                return list(self.servers.values())
            heartbeats.read()
            return [url for status in heartbeats.alive().values() for url in status.servers]

        return find
