"""Turns the errors that Tercet can explain into a message and an exit status."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rl_core.errors import InputError, Interrupted, RunError
from rl_core.secrets import redact


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Ends the process without a traceback if the block raises an error that has an explanation."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        yield
    except Interrupted as error:
        print(redact(str(error)), file=sys.stderr)
        sys.exit(error.status)
    except (InputError, RunError) as error:
        print(f"error: {redact(str(error))}", file=sys.stderr)
        sys.exit(error.status)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes stdout once more as it exits
        sys.exit(RunError.status)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        print("error: the disk is full. Make room, and try again.", file=sys.stderr)
        sys.exit(RunError.status)
    except KeyboardInterrupt:
        print("interrupted.", file=sys.stderr)
        sys.exit(Interrupted.status)
