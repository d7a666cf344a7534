"""Holds the tree of `rl`'s commands, and runs a command line against it.

A command's module is imported only when that command is needed, so that `rl --help` and completion are quick.
"""

import os
import pkgutil
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import click
from click.shell_completion import CompletionItem, shell_complete

from rl.cli.help import DESCRIPTION, describe_settings
from rl.exit_status import exit_on_error
from rl_core.errors import InputError, suggest
from rl_core.network.heartbeat import heartbeat_thread

COMPLETION_VARIABLE = "_RL_COMPLETE"  # the shell sets it when it asks for completions
HELP_OPTIONS = ["-h", "--help"]
ROOT_OPTIONS = [*HELP_OPTIONS, "--version"]


class LazyCommand(NamedTuple):
    address: str  # "module:name" under rl.cli.commands
    summary: str  # its line in `rl --help`


DEFAULT_COMMAND = LazyCommand("train:train_command", "Train by RL. This is `rl @ FILE`, which has no name.")
COMMANDS = {
    "sft": LazyCommand("train:sft_command", "Fine-tune on the examples that [sft] names."),
    "eval": LazyCommand("eval:eval_command", "Measure a model, and say whether RL can learn the task."),
    "chat": LazyCommand("trying:chat_command", "Talk to a trained model, with its system prompt and tools."),
    "serve": LazyCommand("trying:serve_command", "Give a trained model an OpenAI-compatible endpoint."),
    "gepa": LazyCommand("eval:gepa_command", "Search for a better system prompt, and change no weights."),
    "export": LazyCommand("export:export_command", "Write a run's adapter, or a standalone model."),
    "compare": LazyCommand("compare:compare_command", "Train several settings on the same seeds, and compare them."),
    "loss": LazyCommand("loss:loss_group", "Check a loss, or replay it on a recorded step, with no model."),
    "setup": LazyCommand("setup:setup_command", "Write example configs and an environment here."),
    "env": LazyCommand("env:env_group", "Write a new environment, or install one."),
    "config": LazyCommand("config:config_command", "Print the resolved config, without training."),
    "plan": LazyCommand("plan:plan_command", "Show how the devices would be used, and whether the run fits."),
    "doctor": LazyCommand("doctor:doctor_command", "Check the driver, the compiler, memory and disk."),
    "submit": LazyCommand("jobs:submit_command", "Train in the background, when the devices are free."),
    "list": LazyCommand("jobs:list_command", "List your jobs and runs."),
    "status": LazyCommand("jobs:status_command", "Show a run's state, step and reward."),
    "logs": LazyCommand("jobs:logs_command", "Print a job's output, or a service's log."),
    "stop": LazyCommand("jobs:stop_command", "Have a run save its step and stop."),
    "download": LazyCommand("export:download_command", "Export a job's weights."),
    "ui": LazyCommand("jobs:ui_command", "Serve the web page: curves, rollouts and new runs."),
    "orchestrator": LazyCommand("cluster:orchestrator_command", "Lead a run that spans machines."),
    "trainer": LazyCommand("cluster:trainer_command", "Train on this machine, in a run that spans machines."),
    "inference": LazyCommand("cluster:inference_command", "Sample on this machine, in a run that spans machines."),
    "k8s": LazyCommand("k8s:k8s_command", "Print a run's Kubernetes manifests."),
}
# People expect these commands, whose nearest real names would mislead.
OTHER_SPELLINGS = {"train": "rl @ FILE", "run": "rl @ FILE", "resume": "rl --resume RUN"}


def _load(command: LazyCommand) -> click.Command:
    return pkgutil.resolve_name(f"rl.cli.commands.{command.address}")


class CommandTree(click.Group):
    """Finds the command that the first word names. A line that begins with `@` or a flag goes to the default one."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _load(COMMANDS[cmd_name]) if cmd_name in COMMANDS else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name = args[0]
        if name.startswith(("@", "-")):
            return "", _load(DEFAULT_COMMAND), args
        if name in COMMANDS or ctx.resilient_parsing:  # completion never fails
            return name, self.get_command(ctx, name), args[1:]
        if name.endswith(".toml"):
            raise InputError(f'unexpected argument "{name}". Write: rl @ {name}')
        if name in OTHER_SPELLINGS:
            raise InputError(f'unknown command "{name}". Write: {OTHER_SPELLINGS[name]}')
        raise InputError(f'unknown command "{name}". {suggest(name, COMMANDS)}')

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args and not ctx.resilient_parsing:
            raise InputError("name a config, as in: rl @ configs/quickstart.toml. See rl --help.")
        if args and args[0].startswith("-") and args[0] not in ROOT_OPTIONS:
            args = ["--", *args]  # click then passes the whole line on, to the default command
        return super().parse_args(ctx, args)

    def format_usage(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write_usage("rl", "@ FILE [@ FILE ...] [OPTIONS] [--key value ...]")
        formatter.write_usage("rl", "COMMAND ...", prefix="   or: ")

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [*_load(DEFAULT_COMMAND).params, *self.get_params(ctx)]
        records = [option.get_help_record(ctx) for option in options]
        with formatter.section("Options"):
            formatter.write_dl([record for record in records if record])
        with formatter.section("Commands, each of which has its own --help"):
            formatter.write_dl([(name, command.summary) for name, command in COMMANDS.items()])

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write(f"\n{describe_settings()}\n")

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        items = _load(DEFAULT_COMMAND).shell_complete(ctx, incomplete)
        items += click.Command.shell_complete(self, ctx, incomplete)  # a Group's own would import every command
        for name, command in COMMANDS.items():
            if name.startswith(incomplete):
                items.append(CompletionItem(name, help=command.summary))
        return list({item.value: item for item in items}.values())


@click.group(
    "rl",
    cls=CommandTree,
    help=DESCRIPTION,
    context_settings={"help_option_names": HELP_OPTIONS, "max_content_width": 120},
)
@click.version_option(package_name="tercet-rl", message="%(version)s")
def tree() -> None:
    pass


def run(arguments: list[str]) -> None:
    """Runs a command line in this process. A line that click refuses raises InputError, like any other bad input."""
    try:
        with tree.make_context("rl", list(arguments)) as ctx:
            tree.invoke(ctx)
    except click.exceptions.Exit:  # --help or --version has printed its text
        pass
    except click.exceptions.NoArgsIsHelpError as error:
        raise InputError(f"name a command.\n\n{error.format_message()}") from None
    except click.UsageError as error:
        command = error.ctx.command_path.strip() if error.ctx else "rl"
        raise InputError(f"{error.format_message()}\nSee {command} --help.") from None


def run_from_shell() -> None:
    """Runs this process's command line, and ends with the exit status of `rl_core.errors` if it fails."""
    if instruction := os.environ.get(COMPLETION_VARIABLE):
        sys.exit(shell_complete(tree, {}, "rl", COMPLETION_VARIABLE, instruction))
    pulse_file = os.environ.pop("TERCET_PULSE", None)  # Kubernetes' probes look at its age
    heartbeat = heartbeat_thread(Path(pulse_file).touch) if pulse_file else nullcontext()
    with exit_on_error(), heartbeat:
        run(sys.argv[1:])
