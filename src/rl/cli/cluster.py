"""`rl orchestrator`, `rl trainer` and `rl inference`: one service alone."""

import argparse

from rl.cli.train import TrainRequest, read_request
from rl.cluster.network import Address
from rl.jobs.home import apply_secrets
from rl_core.config import Config
from rl_core.config.load import apply_env_files
from rl_core.errors import InputError


def _parser(role: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"rl {role}",
        usage=f"rl {role} @ FILE [options] [--key value ...]",
        description="Runs one service of a run that spans machines. They share output_dir, and start in any order.",
        epilog="The orchestrator's machine takes --resume, and its settings are the ones that count.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--address",
        metavar="HOST[:PORT]",
        help="this machine's address or interface, and its first port (default: its name's address, and free ports)",
    )
    if role != "orchestrator":
        parser.add_argument("--wait", action="store_true", help="if the run ends unfinished, wait for it to be resumed")
    if role == "trainer":
        parser.add_argument("--machine", type=int, metavar="N", help="which of trainer.machines this is, from 0")
    return parser


def service_command(role: str, arguments: list[str]) -> None:
    options, rest = _parser(role).parse_known_args(arguments)
    request = read_request(rest, sft=None)
    config, address = _spread(request), Address.find(options.address)
    if config.slurm:
        apply_secrets()
    apply_env_files(config.env_file)
    from rl.cluster.machines import (  # late: the Hub's client must see env_file
        run_inference_machine,
        run_trainer_machine,
    )
    from rl.launch.launcher import launch

    assert config.machines
    if role == "orchestrator":
        launch(config, request.dry_run, request.resume, request.if_any, address)
    elif role == "inference":
        if not config.machines[1]:
            raise InputError("this run starts no inference server: it is SFT, or has inference.url.")
        run_inference_machine(config, address, options.wait)
    else:
        if (options.machine is None and config.machines[0] > 1) or (number := options.machine or 0) < 0:
            raise InputError(f"say which of the trainer's {config.machines[0]} machines this is, as in: --machine 0")
        run_trainer_machine(config, address, number, options.wait)


def _spread(request: TrainRequest) -> Config:
    config = request.config
    if not config.output_dir:
        raise InputError("the services meet in the run folder. Name one that every machine has: --output-dir DIR")
    if request.dry_run:
        raise InputError("--dry-run is for one machine. Try: rl @ FILE --dry-run")
    trainer = config.trainer.model_copy(update={"machines": config.trainer.machines or 1})
    return config.model_copy(update={"trainer": trainer})
