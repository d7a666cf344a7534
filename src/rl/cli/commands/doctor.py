"""`rl doctor` says whether this machine can train, and how to cure what is wrong. It downloads nothing."""

import sys
from dataclasses import asdict, replace

import click

from rl.cli.config_arguments import ConfigArguments, ConfigCommand
from rl.cli.options import json_option
from rl.doctor.findings import Finding
from rl.printing import print_json
from rl_core.config import Config
from rl_core.config.load import apply_env_files, merge_sources
from rl_core.errors import InputError, RunError

USUAL_MODEL = "Qwen/Qwen2.5-1.5B-Instruct"
USUAL_ENV = "gsm8k"
NO_GPU = Finding("GPU", "ok", "no NVIDIA GPU is in use, so a run takes the CPU, which suits only small models.")


@click.command(cls=ConfigCommand)
@click.option(
    "--full",
    is_flag=False,
    flag_value="",
    metavar="[WORD]",
    help="Also train and time random models, and write a report. With WORD, run only the checks that name it.",
)
@json_option
def doctor_command(arguments: ConfigArguments, full: str | None, as_json: bool) -> None:
    """Checks the driver, the C compiler, GPU memory, disk, shared memory and NCCL.

    It checks them for the config's run, or else for a usual one. The exit status is 2 if that run would be refused.
    """
    if not arguments.files:
        arguments = arguments.with_default("env.0.id", USUAL_ENV).with_default("model", USUAL_MODEL)
    config = merge_sources(arguments.sources()).config
    apply_env_files(config.env_file)
    _examine(config, full, as_json)


def _examine(config: Config, full: str | None, as_json: bool) -> None:
    # These are late, since the Hub's client must see env_file.
    from rl.doctor.free_space import check_gpu_memory
    from rl.doctor.machine import check_machine
    from rl.doctor.nccl import check_all_reduce
    from rl.doctor.preflight import check_interpreters
    from rl.doctor.report import write_report
    from rl.planning.devices import find_machine
    from rl.planning.placement import usable_gpus

    findings: list[Finding] = []

    def add(*new_findings: Finding) -> None:
        findings.extend(new_findings)
        if new_findings and not as_json:
            print(_format(list(new_findings)), flush=True)

    check_interpreters(config)
    machine = find_machine()
    machine = replace(machine, gpus=usable_gpus(config, machine, billions=0))
    if not machine.gpus:
        add(NO_GPU)
    add(*check_machine(config, machine), *map(check_gpu_memory, machine.gpus))
    if len(machine.gpus) > 1 and not _has_errors(findings):
        add(check_all_reduce(machine.gpus))

    report = None
    passed = True
    if full is not None:
        can_train = not _has_errors(findings)
        report, passed = write_report(machine, _format(findings), full, can_train)
        print(f"The report is in {report}. It has not been sent anywhere.", file=sys.stderr)
    if as_json:
        print_json({"findings": list(map(asdict, findings)), "report": str(report) if report else None})
    if _has_errors(findings):
        raise InputError("a run would be refused on this machine, for the errors above.")
    if not passed:
        raise RunError(f"some checks failed. {report} has the details.")


def _has_errors(findings: list[Finding]) -> bool:
    return any(finding.level == "error" for finding in findings)


def _format(findings: list[Finding]) -> str:
    return "\n".join(f"{finding.level:<8}{finding.check:<15}{finding}" for finding in findings)
