"""Ends every process of a run when its standard input closes, which happens however the launcher ends.

It reads one process group id a line. torchrun and some environments move their children to groups of their own;
those are found by a variable that they inherit.
"""

import os
import shutil
import sys
import time
from contextlib import suppress

import psutil

MARKER = "TERCET_LAUNCH"
GRACE_SECONDS = 5


def members(groups: set[int], marker: str) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            ours = os.getpgid(process.pid) in groups or process.environ().get(MARKER) == marker
            if ours and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def main(marker: str) -> None:
    """`marker` is the launch's socket folder."""
    groups = {int(line) for line in sys.stdin}
    for process in members(groups, marker):
        with suppress(psutil.Error):
            process.terminate()
    deadline = time.monotonic() + GRACE_SECONDS
    while (left := members(groups, marker)) and time.monotonic() < deadline + GRACE_SECONDS:
        for process in left if time.monotonic() > deadline else []:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.1)
    shutil.rmtree(marker, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
