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
    """Returns the live processes in these sessions, or whose marker starts so, and all that they have started."""
    parent_of: dict[psutil.Process, int] = {}
    group_of: dict[psutil.Process, int] = {}
    ours = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.status() == psutil.STATUS_ZOMBIE:
                continue
            parent_of[process] = process.ppid()
            group_of[process] = os.getpgid(process.pid)
            if os.getsid(process.pid) in sessions or process.environ().get(MARKER, "").startswith(marker):
                ours.add(process)

    while True:
        our_ids = {process.pid for process in ours}
        our_groups = {group_of[process] for process in ours}
        related = {process for process in group_of if parent_of[process] in our_ids or group_of[process] in our_groups}
        if related <= ours:
            return sorted(ours, key=lambda process: process.pid)
        ours |= related


def end(find: Callable[[], list[psutil.Process]], grace: float, known: Collection[psutil.Process] = ()) -> None:
    """Terminates the processes that are known or found, and kills those that are left after `grace` seconds."""
    left = {*known, *find()}  # a child that loses its parent may not be found again
    for process in left:
        with suppress(psutil.Error):
            process.terminate()
            process.resume()  # if it was stopped

    kill_at = time.monotonic() + grace
    while time.monotonic() < kill_at + GIVE_UP_SECONDS:
        left = {*filter(is_alive, left), *find()}
        if not left:
            return
        if time.monotonic() >= kill_at:
            for process in left:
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
        sessions: list[int] = []
        for line in sys.stdin:
            sessions = [int(word) for word in line.split()]
        end(lambda: members(sessions, f"{socket_dir}/"), GRACE_SECONDS)
        shutil.rmtree(socket_dir, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
