"""Runs `rl loss` in a process that may import torch. Its one argument is a request, as JSON."""

import gc
import json
import sys

import msgspec

from rl_core.errors import ExplainedError, RunError
from trainer.lab.check_report import report_check
from trainer.lab.replay_report import report_replay
from trainer.lab.requests import CheckRequest, LabRequest


def main(request: LabRequest) -> int:
    """Prints the result, and returns the exit status."""
    try:
        if isinstance(request, CheckRequest):
            passed = report_check(request)
            return 0 if passed else RunError.status
        report_replay(request)
        return 0
    except ExplainedError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.status


if __name__ == "__main__":
    gc.freeze()  # rl_core.start has turned the collector off for the imports
    gc.enable()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(main(msgspec.convert(json.loads(sys.argv[1]), LabRequest)))
