"""`rl doctor`: says whether this machine can train, and how to cure what is wrong. It downloads nothing."""

import argparse
import json
import sys
from dataclasses import asdict, replace

from rl.doctor.findings import Finding
from rl_core.config import Config
from rl_core.config.load import apply_env_files, load_config
from rl_core.errors import InputError, RunError

USUAL_RUN = ["--model", "Qwen/Qwen2.5-1.5B-Instruct", "--env.0.id", "gsm8k"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "rl doctor",
        usage="rl doctor [@ FILE] [options] [--key value ...]",
        description="Checks the driver, the C compiler, GPU memory, disk, shared memory and NCCL, for a config's run "
        "or else for a usual one. The exit status is 2 if that run would be refused.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--full",
        nargs="?",
        const="",
        metavar="WORD",
        help="also train and time random models, and write a report; with WORD, only the checks that name it",
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    return parser


def doctor_command(arguments: list[str]) -> None:
    parser = _parser()
    files = [word for at, word in enumerate(arguments) if word.startswith("@") or arguments[at - 1 : at] == ["@"]]
    options, flags = parser.parse_known_args([word for word in arguments if word not in files])
    config = load_config([*(files or USUAL_RUN), *flags]).config
    apply_env_files(config.env_file)
    _examine(config, options.full, options.json)


def _examine(config: Config, full: str | None, as_json: bool) -> None:
    from rl.doctor.machine import check_machine
    from rl.doctor.nccl import check_all_reduce
    from rl.doctor.preflight import check_interpreters
    from rl.doctor.report import write_report
    from rl.doctor.room import check_gpu_memory
    from rl.planning.devices import find_machine  # late: the Hub's client must see env_file
    from rl.planning.placement import usable_gpus

    findings: list[Finding] = []

    def add(*found: Finding) -> None:
        findings.extend(found)
        if found and not as_json:
            print("\n".join(map(_line, found)), flush=True)

    check_interpreters(config)
    machine = find_machine()
    machine = replace(machine, gpus=usable_gpus(config, machine, billions=0))
    if not machine.gpus:
        add(Finding("GPU", "ok", "no NVIDIA GPU is in use, so a run takes the CPU, which suits only small models."))
    add(*check_machine(config, machine), *map(check_gpu_memory, machine.gpus))
    if len(machine.gpus) > 1 and not _has_errors(findings):
        add(check_all_reduce(machine.gpus))

    report, passed = None, True
    if full is not None:
        report, passed = write_report(machine, "\n".join(map(_line, findings)), full, not _has_errors(findings))
        print(f"The report is in {report}. It has not been sent anywhere.", file=sys.stderr)
    if as_json:
        print(json.dumps({"findings": list(map(asdict, findings)), "report": report and str(report)}, indent=2))
    if _has_errors(findings):
        raise InputError("a run would be refused on this machine, for the errors above.")
    if not passed:
        raise RunError(f"some checks failed. {report} has the details.")


def _has_errors(findings: list[Finding]) -> bool:
    return any(finding.level == "error" for finding in findings)


def _line(finding: Finding) -> str:
    return f"{finding.level:<8}{finding.check:<15}{finding}"
