"""Every service starts and ends here: it reads what the launcher decided, and reports why it failed."""

import errno
import gc
import logging
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import msgspec

from rl_core.config import Config
from rl_core.errors import ExplainedError, InputError, NothingToLearn, RunError
from rl_core.events import Kind, Reporter
from rl_core.launch import Launch

DISK_FULL = errno.ENOSPC  # as an exit status, since nothing can then be reported through a file
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)


def run_service(name: str, main: Callable[[Config, Launch, Reporter], None]) -> None:
    """Runs `main` in a process whose first argument is the launch file."""
    gc.freeze()  # the objects that the imports made are never searched again; see `start.py`
    gc.enable()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    launch = msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=Launch)
    config = launch.folder.read_config().with_secrets()
    reporter = Reporter(launch.folder.events_of(launch.machine), name)
    try:
        main(config, launch, reporter)
    except Exception as error:
        _report_and_exit(_first_leaf(error), config, reporter)


def is_disk_full(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS:
        return True
    return _text_says_disk_is_full(error)


def _first_leaf(error: BaseException) -> BaseException:
    """Unwraps the exception groups that asyncio's task groups raise."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error


def _report_and_exit(error: BaseException, config: Config, reporter: Reporter) -> NoReturn:
    if is_disk_full(error) and not isinstance(error, RunError | InputError):
        os._exit(DISK_FULL)
    if _text_asks_for_remote_code(error):
        error = InputError(f'"{config.model}" needs its own code. If you trust it, set trust_remote_code = true.')

    if isinstance(error, ExplainedError):
        reporter.write(_event_kind(error), error.message.strip(), follow_up=error.follow_up)
    else:
        reporter.write("crash", "".join(traceback.format_exception(error)).strip())
    traceback.print_exc()
    sys.exit(InputError.status if isinstance(error, InputError) else RunError.status)


def _event_kind(error: ExplainedError) -> Kind:
    if isinstance(error, InputError):
        return "bad_input"
    if isinstance(error, NothingToLearn):
        return "stopped"
    if isinstance(error, RunError):
        return "failure"
    return "crash"


def _text_says_disk_is_full(error: BaseException) -> bool:
    """Reads the error's text, since safetensors raises no OSError, and `shutil.Error` has no errno."""
    return any(os.strerror(number) in str(error) for number in DISK_FULL_ERRNOS)


def _text_asks_for_remote_code(error: BaseException) -> bool:
    """Reads the error's text, since transformers raises a plain ValueError for a model that needs its own code."""
    return isinstance(error, ValueError) and "trust_remote_code=True" in str(error)
