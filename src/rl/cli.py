"""The `rl` command. Exit status: 0 done, 2 bad input, 1 failed while running."""

import errno
import json
import os
import sys
from importlib.metadata import version

from rl.help import help_text
from rl.resume import with_run_config
from rl_core.config.load import apply_env_files, load_config
from rl_core.errors import InputError, Interrupted, RunError


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        run(sys.argv[1:])
    except Interrupted as error:
        print(error, file=sys.stderr)
        sys.exit(1)
    except (InputError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        print("error: the disk is full. Make room, and try again.", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        print("error: interrupted.", file=sys.stderr)
        sys.exit(1)


def run(arguments: list[str]) -> None:
    if not arguments:
        raise InputError("name a config, as in: rl @ configs/quickstart.toml. See rl --help.")
    if arguments[0] == "eval":
        from rl.eval import evaluate

        evaluate(arguments[1:])
    elif arguments[0] == "env":
        from rl.env import env_command

        env_command(arguments[1:])
    elif arguments[0] == "plan":
        from rl.plan import plan_command

        plan_command(arguments[1:])
    elif arguments[0] == "compare":
        from rl.compare.command import compare_command

        compare_command(arguments[1:])
    elif arguments[0] == "export":
        from rl.export import export_command

        export_command(arguments[1:])
    elif arguments[0] == "loss":  # it needs torch, so it lives with the trainer
        os.execv(sys.executable, [sys.executable, "-P", "-m", "rl_core.start", "trainer.lab", *arguments[1:]])
    elif "--help" in arguments or "-h" in arguments:
        print(help_text())
    elif arguments == ["--version"]:
        print(version("tercet-rl"))
    elif arguments[0] == "config":
        show_config(arguments[1:])
    else:
        train(arguments)


def show_config(arguments: list[str]) -> None:
    loaded = load_config([word for word in arguments if word != "--json"])
    _warn(loaded.notices + [f"{blocker} Training would be refused." for blocker in loaded.blockers])
    if "--json" in arguments:
        print(json.dumps(loaded.config.model_dump(mode="json"), indent=2))
    else:
        print(loaded.config.to_toml(), end="")


def train(arguments: list[str]) -> None:
    resume, dry_run = "--resume" in arguments, "--dry-run" in arguments
    if resume and dry_run:
        raise InputError("--dry-run trains nothing, so it has nothing to resume. Leave one of them out.")
    loaded = load_config(with_run_config(arguments) if resume else [word for word in arguments if word != "--dry-run"])
    if loaded.blockers:
        raise InputError("\n".join(loaded.blockers))
    _warn(loaded.notices)
    apply_env_files(loaded.config.env_file)
    from rl.launcher import launch  # late: a bad config is refused at once, and the Hub's client sees env_file

    launch(loaded.config, dry_run=dry_run, resume=resume)


def _warn(notices: list[str]) -> None:
    for notice in notices:
        print(f"warning: {notice}", file=sys.stderr)
