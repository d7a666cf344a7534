"""The entry point of `rl`. It imports nothing at first, so that an early Ctrl-C also ends it quietly."""

import sys


def main() -> None:
    try:
        from rl import cli

        cli.main()
    except KeyboardInterrupt:
        print("interrupted.", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
