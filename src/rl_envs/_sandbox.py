"""Runs Python code under bubblewrap: no network, none of the user's files, one process, and limited time and memory."""

import asyncio
import importlib.util
import os
import platform
import shutil
import struct
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MAX_OUTPUT = 2000  # bytes
PACKAGES = ("sympy", "mpmath")
# By architecture: its audit number, and the calls that would escape a limit on one process's memory, by making
# processes (clone, clone3, fork, vfork) or unmapped memory (memfd_create, shmget, msgget, socket, socketpair).
FORBIDDEN = {
    "x86_64": (0xC000003E, [56, 435, 57, 58, 319, 29, 68, 41, 53]),
    "aarch64": (0xC00000B7, [220, 435, 279, 194, 186, 198, 199]),
}
PRELUDE = """
import resource, sys, traceback
for kind, limit in (resource.RLIMIT_AS, int(sys.argv[1])), (resource.RLIMIT_NOFILE, 64), (resource.RLIMIT_CORE, 0):
    resource.setrlimit(kind, (limit, limit))
sys.path.append("/packages")
try:
    exec(compile(sys.stdin.read(), "code", "exec"), {"__name__": "__main__"})
except Exception as error:
    print(*traceback.format_exception_only(error), sep="", end="")
"""


class Sandbox:
    def __init__(self, seconds: float, megabytes: int) -> None:
        """Raises OSError where no sandbox can be made."""
        refusal = "the model's code needs a sandbox, so this environment refuses to run"
        if not (bwrap := shutil.which("bwrap")) or platform.machine() not in FORBIDDEN:
            raise OSError(f"{refusal}. On Linux, install bubblewrap, as with: apt install bubblewrap")
        python = os.path.realpath(sys.executable)
        self._walls = [
            bwrap,
            "--unshare-all",
            "--die-with-parent",
            "--new-session",
            "--cap-drop",
            "ALL",
            *_mounts(python),
        ]
        self._program = [python, "-I", "-S", "-u", "-X", "utf8", "-c", PRELUDE, str(megabytes * 2**20)]
        self._seconds, self._slots = seconds, asyncio.Semaphore(os.cpu_count() or 1)
        with _filter() as rules:
            trial = subprocess.run(
                self._command(rules),
                input="print(1)",
                capture_output=True,
                text=True,
                env={},
                pass_fds=[rules],
                timeout=60,
            )
        if trial.stdout != "1\n":
            raise OSError(f"{refusal}. bubblewrap needs unprivileged user namespaces, and said: {trial.stderr.strip()}")

    async def run(self, code: str) -> str:
        """What the code printed, errors included."""
        async with self._slots:
            with _filter() as rules:
                pipe = subprocess.PIPE
                process = await asyncio.create_subprocess_exec(
                    *self._command(rules), stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, env={}, pass_fds=[rules]
                )
            assert process.stdin and process.stdout
            output, note = b"", ""
            try:
                process.stdin.write(code.encode())
                process.stdin.close()
                async with asyncio.timeout(self._seconds):
                    while len(output) <= MAX_OUTPUT and (more := await process.stdout.read(MAX_OUTPUT)):
                        output += more
                note = "\n[stopped: too much output]" if len(output) > MAX_OUTPUT else ""
            except TimeoutError:
                note = f"\n[stopped after {self._seconds:g} seconds]"
            finally:
                with suppress(ProcessLookupError):
                    process.kill()
                await process.stdout.read()
                await process.wait()
        return (output[:MAX_OUTPUT].decode(errors="replace") + note).strip() or "[no output: use print()]"

    def _command(self, rules: int) -> list[str]:
        return [*self._walls, "--seccomp", str(rules), *self._program]


def _mounts(python: str) -> list[str]:
    """Python and the system's libraries, read-only. Nothing is writable."""
    shared = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", sysconfig.get_path("stdlib"), python]
    shared += map(str, Path(python).parents[1].glob("lib/*.so*"))
    words = [word for path in shared for word in ("--ro-bind-try", path, path)]
    for spec in filter(None, map(importlib.util.find_spec, PACKAGES)):
        words += ["--ro-bind", os.path.dirname(str(spec.origin)), f"/packages/{spec.name}"]
    return [*words, "--remount-ro", "/", "--chdir", "/"]


@contextmanager
def _filter() -> Iterator[int]:
    """A descriptor from which bubblewrap reads a seccomp program that refuses the FORBIDDEN calls."""
    architecture, calls = FORBIDDEN[platform.machine()]
    load, if_equal, if_at_least, answer = 0x20, 0x15, 0x35, 0x06
    allow, refuse = 0x7FFF0000, 0x00050001  # the latter gives EPERM
    # An instruction is: its kind, how many to skip if true, how many if false, and its value.
    program = [(load, 0, 0, 4), (if_equal, 0, len(calls) + 3, architecture), (load, 0, 0, 0)]
    program += [(if_at_least, len(calls) + 1, 0, 0x40000000)]  # x32's numbers for the same calls
    program += [(if_equal, len(calls) - at, 0, call) for at, call in enumerate(calls)]
    program += [(answer, 0, 0, allow), (answer, 0, 0, refuse)]
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
        file.seek(0)
        yield file.fileno()
