"""Runs a module of `support` as several ranks of the trainer."""

import os
import subprocess
import sys


def run_ranks(count, module, *arguments):
    shared = os.environ | {"WORLD_SIZE": str(count), "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-m", module, *arguments]
    processes = [subprocess.Popen(command, env=shared | {"RANK": str(rank)}) for rank in range(count)]
    try:
        assert [process.wait(300) for process in processes] == [0] * count
    finally:
        for process in processes:
            process.kill()
