"""A session keeps a model served in a child process, on a private socket, for `rl chat` and the page."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, Self

import httpx
import msgspec

from rl.exit_status import exit_on_error
from rl.jobs import home
from rl.launch.variables import working_directory
from rl.trying.serve import Subject, serve
from rl_core.config import Config
from rl_core.config.load import merge_sources
from rl_core.config.sources import read_file
from rl_core.errors import InputError, RunError
from rl_core.run.tasks import ServeTask

TRAINED = "trained"
POLL_SECONDS = 0.2
Message = dict[str, Any]


class Answer(msgspec.Struct):
    messages: list[Message]  # the model's, and any results of tools
    is_cut_off: bool


class _Order(msgspec.Struct):
    model: str
    task: ServeTask
    widens_context: bool


class Session:
    def __init__(self, subject: Subject, config: Config, is_greedy: bool = True, widens_context: bool = True) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="tercet-chat-", dir="/tmp")  # a socket's path must be short
        folder = Path(self._scratch.name)
        self._socket, self._log = folder / "socket", folder / "log"
        task = ServeTask(TRAINED, socket=str(self._socket), is_greedy=is_greedy)
        (folder / "order.json").write_bytes(msgspec.json.encode(_Order(subject.name, task, widens_context)))
        (folder / "config.toml").write_text(config.to_toml(), encoding="utf-8")
        cwd = working_directory(subject.run) if subject.run else "."
        with self._log.open("wb") as log:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, folder],
                stdin=subprocess.PIPE,  # it ends when this closes, also if we are killed
                stdout=log,
                stderr=log,
                cwd=cwd if Path(cwd).is_dir() else None,
                env=home.variables_with_secrets(),
                start_new_session=True,  # Ctrl-C only cancels a reply
            )
        transport = httpx.HTTPTransport(uds=str(self._socket))
        self._client = httpx.Client(base_url="http://localhost", transport=transport, timeout=None, trust_env=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._client.close()
        self._end_child()
        self._scratch.cleanup()

    @property
    def has_ended(self) -> bool:
        return self._child.poll() is not None

    def wait_until_up(self) -> None:
        while not self._socket.exists():
            if self.has_ended:
                raise self._why_it_ended()
            time.sleep(POLL_SECONDS)

    def ask(self, messages: list[Message], model: str = TRAINED) -> Answer:
        """Raises InputError if the conversation is refused, after which the session can go on."""
        self.wait_until_up()
        try:
            response = self._client.post("/chat", json={"model": model, "messages": messages})
        except httpx.TransportError:
            raise self._why_it_ended() from None
        if response.is_success:
            return msgspec.json.decode(response.content, type=Answer)
        if response.is_client_error:
            raise InputError(response.json()["error"]["message"])
        raise RunError(f"the model gave no answer: {response.text}")

    def _end_child(self) -> None:
        assert self._child.stdin
        self._child.stdin.close()
        self._child.wait()

    def _why_it_ended(self) -> InputError | RunError:
        self._end_child()
        _, _, error = self._log.read_text(errors="replace").rpartition("\nerror: ")
        kind = InputError if self._child.returncode == InputError.status else RunError
        return kind(error.removeprefix("error: ").strip())


def _interrupt_when_stdin_closes() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _serve_order(folder: Path) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    threading.Thread(target=_interrupt_when_stdin_closes, daemon=True).start()
    order = msgspec.json.decode((folder / "order.json").read_bytes(), type=_Order)
    config = merge_sources([read_file(folder / "config.toml")]).config
    serve(order.model, config, order.task, order.widens_context)


if __name__ == "__main__":
    with exit_on_error():
        _serve_order(Path(sys.argv[1]))
