"""The `rl` command. Exit status: 0 done, 1 failed while running, 2 bad input, 3 nothing to learn, 130 stopped."""

import json
import os
import sys
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path

from rl.cli.help import help_text
from rl.cli.train import train_command
from rl.exit_status import exiting
from rl_core.config.load import load_config
from rl_core.errors import InputError
from rl_core.network.heartbeat import beating
from rl_core.secrets import by_name


def run_from_shell() -> None:
    pulse = os.environ.pop("TERCET_PULSE", None)  # a file for Kubernetes' probes
    with exiting(), beating(Path(pulse).touch) if pulse else nullcontext():
        run(sys.argv[1:])


def run(arguments: list[str]) -> None:
    if arguments in ([], ["sft"]):
        raise InputError("name a config, as in: rl @ configs/quickstart.toml. See rl --help.")
    if arguments[0] == "eval":
        from rl.cli.eval import evaluate

        evaluate(arguments[1:])
    elif arguments[0] == "env":
        from rl.cli.env import env_command

        env_command(arguments[1:])
    elif arguments[0] == "plan":
        from rl.cli.plan import plan_command

        plan_command(arguments[1:])
    elif arguments[0] == "doctor":
        from rl.cli.doctor import doctor_command

        doctor_command(arguments[1:])
    elif arguments[0] == "compare":
        from rl.compare.command import compare_command

        compare_command(arguments[1:])
    elif arguments[0] == "export":
        from rl.export.export import export_command

        export_command(arguments[1:])
    elif arguments[0] in ("orchestrator", "trainer", "inference"):
        from rl.cli.cluster import service_command

        service_command(arguments[0], arguments[1:])
    elif arguments[0] in ("submit", "list", "status", "logs", "stop", "download"):
        from rl.cli.jobs import job_command

        job_command(arguments[0], arguments[1:])
    elif arguments[0] == "setup":
        from rl.cli.setup import setup_command

        setup_command(arguments[1:])
    elif arguments[0] == "ui":
        from rl.ui.server import ui_command

        ui_command(arguments[1:])
    elif arguments[0] == "k8s":
        from rl.cli.k8s import k8s_command

        k8s_command(arguments[1:])
    elif arguments[0] == "loss":  # it needs torch, so it lives with the trainer
        os.execv(sys.executable, [sys.executable, "-P", "-m", "rl_core.start", "trainer.lab", *arguments[1:]])
    elif "--help" in arguments or "-h" in arguments:
        print(help_text())
    elif arguments == ["--version"]:
        print(version("tercet-rl"))
    elif arguments[0] == "config":
        show_config(arguments[1:])
    else:
        train_command(arguments[arguments[0] == "sft" :], sft=arguments[0] == "sft")


def show_config(arguments: list[str]) -> None:
    loaded = load_config([word for word in arguments if word != "--json"])
    _warn(loaded.notices + [f"{blocker} Training would be refused." for blocker in loaded.blockers])
    if "--json" in arguments:
        print(json.dumps(by_name(loaded.config.model_dump(mode="json")), indent=2))
    else:
        print(loaded.config.to_toml(), end="")


def _warn(notices: list[str]) -> None:
    for notice in notices:
        print(f"warning: {notice}", file=sys.stderr)
