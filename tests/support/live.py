"""A run of the real `rl` command that can be watched and disturbed while it goes on."""

import json
import os
import subprocess
import time
import uuid
from contextlib import suppress

import psutil

from support.runs import COMMAND, WITHOUT_GPU

ORPHAN_SECONDS = 10


class Live:
    """Its processes are known by a tag in their environment or their arguments, so that orphans are found too."""

    def __init__(self, folder, arguments, output=None, deadline=300, command=COMMAND):
        self.run, self._arguments, self._deadline = folder / "run", arguments, deadline
        self._output, self.tag = output or folder / "output.txt", uuid.uuid4().hex
        self.launcher, self._command = None, command

    def start(self, *more, fresh=""):
        """`fresh` names the modules that do not start from the fork server."""
        with self._output.open("ab") as output:
            self._read_from = output.tell()
            self.launcher = subprocess.Popen(
                [*self._command, *map(str, [*self._arguments, *more])],
                env=os.environ | WITHOUT_GPU | {"LIVE_TAG": self.tag, "FORKSERVER_SKIPS": fresh},
                stdout=output,
                stderr=output,
            )
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()

    @property
    def said(self):
        """By the latest launcher."""
        return self._output.read_bytes()[self._read_from :].decode()

    @property
    def step(self):
        with suppress(FileNotFoundError, IndexError), (self.run / "metrics.jsonl").open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 2**14))
            return json.loads(file.read().split(b"\n")[-2])["step"]
        return 0

    @property
    def saved(self):
        return sorted(int(path.name[5:]) for path in self.run.glob("checkpoints/step_*"))

    def until(self, condition, pause=0.02):
        deadline = time.monotonic() + self._deadline
        while not (found := condition()):
            assert self.launcher.poll() is None or condition(), self.said
            assert time.monotonic() < deadline, f"it hangs:\n{self.said}"
            time.sleep(pause)
        return found

    def advance(self, steps=1):
        goal = self.step + steps
        self.until(lambda: self.step >= goal)

    def end(self):
        """Waits for the launcher and then for all else. Returns the exit status."""
        self.until(lambda: self.launcher.poll() is not None)
        deadline = time.monotonic() + ORPHAN_SECONDS
        while left := self.processes():
            assert time.monotonic() < deadline, f"orphans: {[each.info['cmdline'] for each in left]}"
            time.sleep(0.1)
        return self.launcher.returncode

    def processes(self, role=None):
        return [
            each
            for each in psutil.process_iter(["cmdline", "environ"])
            if self.tag in [(each.info["environ"] or {}).get("LIVE_TAG"), *(each.info["cmdline"] or [])]
            and role in (None, _role(each.info["cmdline"] or []))
        ]


def _role(words):
    if words[:1] and words[0].startswith("VLLM::"):
        return "engine"
    module = next(iter(words[3:4]), "")
    return {
        "rl": "launcher",
        "rl.services.reaper": "reaper",
        "rl_core.start": next(iter(words[4:5]), "").removesuffix(".embedded"),
        "torch.distributed.run": "torchrun",
        "orchestrator.worker": "worker",
        "tercet_vllm": "inference",
    }.get(module)
