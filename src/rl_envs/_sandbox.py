"""This module runs a model's Python code under bubblewrap.

The code has no network and none of the user's files. It is one process, with limited time and memory.
"""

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
from typing import NamedTuple

MAX_OUTPUT_BYTES = 2000
PACKAGES = ("sympy", "mpmath")  # the code may import these, beside the standard library
REFUSAL = "the model's code needs a sandbox, so this environment refuses to run"
ISOLATION_FLAGS = ["--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]


class _Architecture(NamedTuple):
    audit_number: int  # by which seccomp knows it
    forbidden_calls: dict[str, int]  # the number of each system call


# These calls would escape a limit on one process's memory, by making processes or memory that is not mapped.
ARCHITECTURES = {
    "x86_64": _Architecture(
        audit_number=0xC000003E,
        forbidden_calls={
            "clone": 56,
            "clone3": 435,
            "fork": 57,
            "vfork": 58,
            "memfd_create": 319,
            "shmget": 29,
            "msgget": 68,
            "socket": 41,
            "socketpair": 53,
        },
    ),
    "aarch64": _Architecture(
        audit_number=0xC00000B7,
        forbidden_calls={
            "clone": 220,
            "clone3": 435,
            "memfd_create": 279,
            "shmget": 194,
            "msgget": 186,
            "socket": 198,
            "socketpair": 199,
        },
    ),
}

# A seccomp filter is a program in classic BPF. These are its operations, its inputs and its results.
LOAD = 0x20
JUMP_IF_EQUAL = 0x15
JUMP_IF_AT_LEAST = 0x35
RETURN = 0x06
CALL_NUMBER_OFFSET = 0
ARCHITECTURE_OFFSET = 4
FIRST_X32_CALL = 0x40000000  # from here on, the x32 ABI has other numbers for the same calls
ALLOW = 0x7FFF0000
FAIL_WITH_EPERM = 0x00050001

# This runs in the sandbox. It sets the limits, and then runs the code that it reads from stdin.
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
    """A sandbox runs each piece of code in a new, isolated process, and at most one for each CPU at a time."""

    def __init__(self, seconds: float, megabytes: int) -> None:
        """Raises OSError where no sandbox can be made."""
        bwrap = shutil.which("bwrap")
        if not bwrap or platform.machine() not in ARCHITECTURES:
            raise OSError(f"{REFUSAL}. On Linux, install bubblewrap, as with: apt install bubblewrap")
        python = os.path.realpath(sys.executable)
        self._bwrap_command = [bwrap, *ISOLATION_FLAGS, *_mount_flags(python)]
        self._python_command = [python, "-I", "-S", "-u", "-X", "utf8", "-c", PRELUDE, str(megabytes * 2**20)]
        self._seconds = seconds
        self._slots = asyncio.Semaphore(os.cpu_count() or 1)
        self._check_it_works()

    async def run(self, code: str) -> str:
        """Runs the code, and returns what it printed, errors included."""
        async with self._slots:
            with _seccomp_filter() as descriptor:
                process = await asyncio.create_subprocess_exec(
                    *self._command(descriptor),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    env={},
                    pass_fds=[descriptor],
                )
            assert process.stdout
            try:
                output = await self._communicate(process, code)
            finally:
                with suppress(ProcessLookupError):
                    process.kill()
                await process.stdout.read()
                await process.wait()
        return output.strip() or "[no output: use print()]"

    async def _communicate(self, process: asyncio.subprocess.Process, code: str) -> str:
        """Sends the code, and reads its output until that ends, is too long, or the time is up."""
        assert process.stdin and process.stdout
        process.stdin.write(code.encode())
        process.stdin.close()
        output = b""
        note = ""
        try:
            async with asyncio.timeout(self._seconds):
                while len(output) <= MAX_OUTPUT_BYTES:
                    chunk = await process.stdout.read(MAX_OUTPUT_BYTES)
                    if not chunk:
                        break
                    output += chunk
            if len(output) > MAX_OUTPUT_BYTES:
                note = "\n[stopped: too much output]"
        except TimeoutError:
            note = f"\n[stopped after {self._seconds:g} seconds]"
        return output[:MAX_OUTPUT_BYTES].decode(errors="replace") + note

    def _check_it_works(self) -> None:
        with _seccomp_filter() as descriptor:
            trial = subprocess.run(
                self._command(descriptor),
                input="print(1)",
                capture_output=True,
                text=True,
                env={},
                pass_fds=[descriptor],
                timeout=60,
            )
        if trial.stdout != "1\n":
            raise OSError(f"{REFUSAL}. bubblewrap needs unprivileged user namespaces, and said: {trial.stderr.strip()}")

    def _command(self, filter_descriptor: int) -> list[str]:
        return [*self._bwrap_command, "--seccomp", str(filter_descriptor), *self._python_command]


def _mount_flags(python: str) -> list[str]:
    """Returns bubblewrap's flags that mount Python and the system's libraries read-only. Nothing is writable."""
    paths = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", sysconfig.get_path("stdlib"), python]
    python_prefix = Path(python).parents[1]
    paths += [str(library) for library in python_prefix.glob("lib/*.so*")]
    flags = []
    for path in paths:
        flags += ["--ro-bind-try", path, path]
    for package in PACKAGES:
        spec = importlib.util.find_spec(package)
        if spec:
            flags += ["--ro-bind", os.path.dirname(str(spec.origin)), f"/packages/{package}"]
    return [*flags, "--remount-ro", "/", "--chdir", "/"]


@contextmanager
def _seccomp_filter() -> Iterator[int]:
    """Yields a file descriptor from which bubblewrap reads the seccomp program."""
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(_seccomp_program(ARCHITECTURES[platform.machine()]))
        file.seek(0)
        yield file.fileno()


def _seccomp_program(architecture: _Architecture) -> bytes:
    """Returns a program that refuses the forbidden calls, and any call made as another architecture or ABI."""
    calls = list(architecture.forbidden_calls.values())
    # Every jump leads to the last instruction, which refuses the call.
    program = [
        _instruction(LOAD, ARCHITECTURE_OFFSET),
        _instruction(JUMP_IF_EQUAL, architecture.audit_number, skip_if_false=len(calls) + 3),
        _instruction(LOAD, CALL_NUMBER_OFFSET),
        _instruction(JUMP_IF_AT_LEAST, FIRST_X32_CALL, skip_if_true=len(calls) + 1),
    ]
    for index, call in enumerate(calls):
        program.append(_instruction(JUMP_IF_EQUAL, call, skip_if_true=len(calls) - index))
    program.append(_instruction(RETURN, ALLOW))
    program.append(_instruction(RETURN, FAIL_WITH_EPERM))
    return b"".join(program)


def _instruction(operation: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", operation, skip_if_true, skip_if_false, value)
