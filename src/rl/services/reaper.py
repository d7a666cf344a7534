"""Ends every process of a run when its standard input closes, which happens however the launcher ends.

Each line that it reads lists the services' sessions. torchrun and some environments move their children to
sessions of their own; those are found by a variable that they inherit, or through their parents.
"""

import os
import shutil
import sys
import time
from collections.abc import Callable, Collection
from contextlib import suppress

import psutil
from filelock import FileLock

MARKER = "TERCET_LAUNCH"  # its value is the launch's socket folder, a slash, and the service
GRACE_SECONDS = 4
GIVE_UP_SECONDS = 5  # on a process that is stuck in the kernel


def members(sessions: Collection[int], marker: str) -> list[psutil.Process]:
    """The live processes in these sessions, or whose marker starts so, and all that they have started."""
    places, found = {}, set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.status() != psutil.STATUS_ZOMBIE:
                places[process] = process.ppid(), os.getpgid(process.pid)
                if os.getsid(process.pid) in sessions or process.environ().get(MARKER, "").startswith(marker):
                    found.add(process)
    while True:
        parents, own_groups = {process.pid for process in found}, {places[process][1] for process in found}
        more = {process for process, (parent, group) in places.items() if parent in parents or group in own_groups}
        if more <= found:
            return sorted(found, key=lambda process: process.pid)
        found |= more


def end(find: Callable[[], list[psutil.Process]], grace: float, known: Collection[psutil.Process] = ()) -> None:
    known = {*known, *find()}  # a child that loses its parent may not be found again
    for process in known:
        with suppress(psutil.Error):
            process.terminate()
            process.resume()  # if it was stopped
    deadline = time.monotonic() + grace
    while (known := {*filter(is_alive, known), *find()}) and time.monotonic() < deadline + GIVE_UP_SECONDS:
        for process in known if time.monotonic() >= deadline else []:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def main(socket_dir: str, lock: str) -> None:
    """The lock keeps a resume out of the run folder while anything could still write there."""
    with FileLock(lock):
        sessions = [int(word) for word in ["", *sys.stdin][-1].split()]
        end(lambda: members(sessions, f"{socket_dir}/"), GRACE_SECONDS)
        shutil.rmtree(socket_dir, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
