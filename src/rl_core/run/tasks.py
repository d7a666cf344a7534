"""A command that trains nothing, such as `rl serve`, tells its orchestrator what to do in `task.json`."""

from typing import TypeVar

import msgspec

from rl_core.run.folder import RunFolder

Task = TypeVar("Task")


class ServeTask(msgspec.Struct):
    model_name: str  # under which the API lists the model
    port: int = 0  # on localhost. 0 is any that is free
    socket: str = ""  # a private Unix socket, in the place of the port. Only there may a client use the environment
    api_key_var: str = ""  # the variable that holds the key which clients must send
    is_greedy: bool = True  # whether a chat is sampled as an eval is


class PromptSearchTask(msgspec.Struct):
    is_greedy: bool  # whether rollouts are sampled as in an eval
    reflection_model: str = ""
    reflection_url: str = ""  # without it, the model itself reflects
    reflection_key_var: str = ""


def write_task(folder: RunFolder, task: msgspec.Struct) -> None:
    folder.task.write_bytes(msgspec.json.encode(task))


def read_task(folder: RunFolder, kind: type[Task]) -> Task:
    return msgspec.json.decode(folder.task.read_bytes(), type=kind)
