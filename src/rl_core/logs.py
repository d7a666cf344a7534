"""Writes a child process's output to a log without secrets, and reads from that log why the process ended."""

import signal
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from rl_core.secrets import redact


def start_logged(command: Sequence[str], log: Path, **options: Any) -> subprocess.Popen[bytes]:
    """Starts a process whose output goes to the end of `log`, without secrets."""
    log.touch()
    options |= {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.Popen(command, **options)
    threading.Thread(target=_copy, args=(process.stdout, log), daemon=True).start()
    return process


def _copy(pipe: IO[bytes], log: Path) -> None:
    with pipe, log.open("ab", buffering=0) as output:
        for line in pipe:
            with suppress(OSError):  # on a full disk the pipe must still be emptied
                output.write(redact(line.decode(errors="replace")).encode())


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
