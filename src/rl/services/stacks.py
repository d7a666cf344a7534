"""Has every Python process of a stalled run print its stacks, and gathers them in one file."""

import resource
import signal
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from rl.services.processes import Processes
from rl_core.files import Tail
from rl_core.run.folder import RunFolder

# Our own processes print their stacks on SIGUSR1. These words follow "python -P" in their commands.
OUR_COMMANDS = (["-m", "rl_core.start"], ["-m", "orchestrator.worker"])
PRINT_SECONDS = 1


def dump_stacks(processes: Processes, folder: RunFolder, aborted: Collection[str]) -> Path:
    """Returns the file. Stock vLLM prints its stacks only as it aborts, so the `aborted` services are made to."""
    target = folder.log("stacks")
    logs = {log.stem: Tail(log) for log in sorted(folder.logs.glob("*.log")) if log != target}
    note = b""
    for name in processes.running:
        for process in processes.members(name):
            with suppress(psutil.Error):
                if process.cmdline()[2:4] in OUR_COMMANDS:
                    process.send_signal(signal.SIGUSR1)
                elif name in aborted:
                    process.rlimit(resource.RLIMIT_CORE, (0, 0))  # a core would be huge, and hold the secrets
                    note += f"Tercet aborts {process.name()} ({process.pid}), to see its stacks.\n".encode()
                    process.send_signal(signal.SIGABRT)
                process.resume()  # a stopped process prints nothing
    time.sleep(PRINT_SECONDS)
    with suppress(OSError), target.open("ab") as file:
        file.write(note)
        for name, log in logs.items():
            heading = f"=== {name}, {time.strftime('%Y-%m-%d %H:%M:%S')}".encode()
            file.write(b"\n".join([heading, *log.lines(), b"\n"]))
    return target
