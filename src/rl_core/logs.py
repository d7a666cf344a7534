"""This module writes a child process's output to a log without secrets, and reads there why the process ended."""

import signal
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from rl_core.secrets import redact

OUT_OF_MEMORY_HINT = "which often means that the machine ran out of memory"
SEARCHED_BYTES = 2**20  # at the end of a log
SEARCHED_LINES = 1000
QUOTED_LAST_LINES = 15
QUOTED_EARLIER_ERRORS = 3
MAX_LINE_CHARACTERS = 400


def start_logged(command: Sequence[str], log: Path, **options: Any) -> subprocess.Popen[bytes]:
    """Starts a process whose output goes to the end of `log`, without secrets."""
    log.touch()
    options |= {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.Popen(command, **options)
    threading.Thread(target=_copy_redacted, args=(process.stdout, log), daemon=True).start()
    return process


def _copy_redacted(pipe: IO[bytes], log: Path) -> None:
    with pipe, log.open("ab", buffering=0) as output:
        for line in pipe:
            with suppress(OSError):  # on a full disk the pipe must still be emptied
                output.write(redact(line.decode(errors="replace")).encode())


def describe_exit(status: int, log: Path) -> str:
    """Says why a process that reported nothing has ended, from its exit status and its log."""
    quote = quote_log(log)
    if status == -signal.SIGKILL:
        return f"was killed by SIGKILL, {OUT_OF_MEMORY_HINT}. {quote}"
    if status < 0:
        return f"was killed by {signal.Signals(-status).name}. {quote}"
    if status > 0 and _torchrun_lost_a_rank(quote):
        return f"lost a rank to SIGKILL, {OUT_OF_MEMORY_HINT}. Its log is {log}"
    return f"exited with status {status}. {quote}"


def _torchrun_lost_a_rank(log_text: str) -> bool:
    """Reads torchrun's words, since its exit status does not say how a rank ended."""
    return "Signal 9 (SIGKILL) received" in log_text


def quote_log(log: Path) -> str:
    """Returns the last lines of a log, after the first few errors above them."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - SEARCHED_BYTES))
        text = file.read().decode(errors="replace")
    lines = [line[:MAX_LINE_CHARACTERS] for line in text.splitlines() if line.strip()]

    # vLLM ends with a generic error. The cause is the first one, far above.
    earlier_lines = lines[-SEARCHED_LINES:-QUOTED_LAST_LINES]
    errors = [line for line in earlier_lines if "Error: " in line and " WARNING " not in line]

    quote = [f"From {log}:"]
    if errors:
        quote += errors[:QUOTED_EARLIER_ERRORS]
        quote.append("...")
    quote += lines[-QUOTED_LAST_LINES:]
    return "\n".join(quote)
