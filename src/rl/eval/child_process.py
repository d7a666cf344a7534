"""Runs an eval in a child process, for `rl.evaluate`.

An eval sets variables and signal handlers, which a caller's script or notebook must be spared.
The two processes exchange files in a scratch folder: the config and the request go in, and the outcome comes out.
"""

import subprocess
import sys
from pathlib import Path
from typing import Any

import msgspec

from rl.eval.request import EvalRequest
from rl.exit_status import exit_on_error
from rl.jobs import home
from rl_core.config import Config
from rl_core.config.load import merge_sources
from rl_core.config.sources import read_file
from rl_core.errors import ExplainedError, InputError, RunError
from rl_core.secrets import redact

CONFIG_FILE = "config.toml"
REQUEST_FILE = "request.json"
OUTCOME_FILE = "outcome.json"
STDERR_CHARACTERS = 4000  # that are shown of a child which crashed


class EvalOutcome(msgspec.Struct):
    """The reports, or else the error that ended the eval. A broken environment is no error: it has its report."""

    reports: list[dict[str, Any]] = []
    error: str | None = None
    is_bad_input: bool = False


def evaluate_in_child(config: Config, request: EvalRequest, scratch: Path) -> list[dict[str, Any]]:
    """Returns the child's reports, or raises the error that it met."""
    (scratch / CONFIG_FILE).write_text(config.to_toml(), encoding="utf-8")
    (scratch / REQUEST_FILE).write_bytes(msgspec.json.encode(request))
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__, str(scratch)],
        env=home.variables_with_secrets(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if not (scratch / OUTCOME_FILE).exists():
        raise RunError(f"the eval ended with status {child.returncode}:\n{child.stderr[-STDERR_CHARACTERS:].strip()}")
    outcome = msgspec.json.decode((scratch / OUTCOME_FILE).read_bytes(), type=EvalOutcome)
    if outcome.error is None:
        return outcome.reports
    if outcome.is_bad_input:
        raise InputError(outcome.error)
    raise RunError(outcome.error)


def _run_request(scratch: Path) -> EvalOutcome:
    from rl.eval.evaluate import evaluate_models  # late: only the child needs the launcher

    request = msgspec.json.decode((scratch / REQUEST_FILE).read_bytes(), type=EvalRequest)
    try:
        # The parent has applied the RL_* variables. Applied again, they would win over its keywords.
        config = merge_sources([read_file(scratch / CONFIG_FILE)]).config
        reports, _ = evaluate_models(config, request, progress_on_stderr=True)
    except ExplainedError as error:
        message = redact(str(error)).encode(errors="backslashreplace").decode()
        return EvalOutcome(error=message, is_bad_input=isinstance(error, InputError))
    return EvalOutcome(reports)


if __name__ == "__main__":
    with exit_on_error():
        folder = Path(sys.argv[1])
        (folder / OUTCOME_FILE).write_bytes(msgspec.json.encode(_run_request(folder)))
