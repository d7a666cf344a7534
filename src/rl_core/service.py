"""How a service starts and ends: it reads what the launcher decided, and reports why it failed."""

import errno
import gc
import logging
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

import msgspec

from rl_core.config import Config
from rl_core.errors import ExplainedError, InputError, NothingToLearn, RunError
from rl_core.events import Kind, Reporter
from rl_core.launch import Launch

DISK_FULL = errno.ENOSPC  # as an exit status, since nothing can then be reported through a file
EXPLAINED: dict[Kind, type] = {"bad_input": InputError, "stopped": NothingToLearn, "failure": RunError}


def run_service(name: str, main: Callable[[Config, Launch, Reporter], None]) -> None:
    """Runs `main` in a process whose first argument is the launch file."""
    gc.freeze()  # what the imports made is never searched again
    gc.enable()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    launch = msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=Launch)
    config = launch.folder.read_config().with_secrets()
    reporter = Reporter(launch.folder.events_of(launch.machine), name)
    try:
        main(config, launch, reporter)
    except Exception as caught:
        error: BaseException = caught
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if is_disk_full(error) and not isinstance(error, RunError | InputError):
            os._exit(DISK_FULL)
        if isinstance(error, ValueError) and "trust_remote_code=True" in str(error):  # as transformers puts it
            error = InputError(f'"{config.model}" needs its own code. If you trust it, set trust_remote_code = true.')
        kind: Kind = next((kind for kind, explained in EXPLAINED.items() if isinstance(error, explained)), "crash")
        if isinstance(error, ExplainedError):
            reporter.write(kind, error.message.strip(), follow_up=error.follow_up)
        else:
            reporter.write(kind, "".join(traceback.format_exception(error)).strip())
        traceback.print_exc()
        sys.exit(2 if isinstance(error, InputError) else 1)


def is_disk_full(error: BaseException) -> bool:
    """By its text, since safetensors raises no OSError."""
    return any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT))
