"""Starts `rl`. It imports nothing at first, so that an early Ctrl-C also ends it quietly."""

import sys


def main() -> None:
    try:
        from rl.cli.main import run_from_shell

        run_from_shell()
    except KeyboardInterrupt:
        print("interrupted.", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
