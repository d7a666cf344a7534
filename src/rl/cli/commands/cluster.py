"""`rl orchestrator`, `rl trainer` and `rl inference` each run one service of a run that spans machines."""

from typing import Any

import click

from rl.cli.config_arguments import ConfigArguments, ConfigCommand
from rl.cli.options import combined, start_options
from rl.cli.train_request import TrainRequest, read_request
from rl.cluster.network import Address
from rl.jobs.home import apply_secrets
from rl_core.config import Config
from rl_core.config.load import apply_env_files
from rl_core.errors import InputError

service_options = combined(
    click.option(
        "--address",
        metavar="HOST[:PORT]",
        help="This machine's address or interface, and its first port. Default: its name's address, and free ports.",
    ),
    start_options(hide=("--dry-run",)),
)
wait_option = click.option("--wait", is_flag=True, help="If the run ends unfinished, wait for it to be resumed.")


@click.command(cls=ConfigCommand)
@service_options
def orchestrator_command(arguments: ConfigArguments, address: str | None, **start: Any) -> None:
    """Leads a run that spans machines. The services share output_dir, and start in any order.

    This is the command that takes --resume, and its settings are the ones that count.
    """
    request = read_request(arguments, **start)
    config, own_address = _prepare_machine(request, address)
    from rl.launch.launcher import launch  # late: the Hub's client must see env_file

    launch(config, request.dry_run, request.resume, request.resume_if_any, own_address)


@click.command(cls=ConfigCommand)
@click.option("--machine", type=int, metavar="N", help="Which of trainer.machines this is, from 0.")
@wait_option
@service_options
def trainer_command(
    arguments: ConfigArguments, machine: int | None, wait: bool, address: str | None, **start: Any
) -> None:
    """Runs this machine's share of the trainer. The services share output_dir, and start in any order.

    The orchestrator's machine takes --resume, and its settings are the ones that count.
    """
    config, own_address = _prepare_machine(read_request(arguments, **start), address)
    from rl.cluster.machines import run_trainer_machine  # late: the Hub's client must see env_file

    assert config.machines
    trainer_machines, _ = config.machines
    if machine is None and trainer_machines == 1:
        machine = 0
    if machine is None or machine < 0:
        raise InputError(f"say which of the trainer's {trainer_machines} machines this is, as in: --machine 0")
    run_trainer_machine(config, own_address, machine, wait)


@click.command(cls=ConfigCommand)
@wait_option
@service_options
def inference_command(arguments: ConfigArguments, wait: bool, address: str | None, **start: Any) -> None:
    """Runs inference servers on this machine. The services share output_dir, and start in any order.

    The orchestrator's machine takes --resume, and its settings are the ones that count.
    """
    config, own_address = _prepare_machine(read_request(arguments, **start), address)
    from rl.cluster.machines import run_inference_machine  # late: the Hub's client must see env_file

    assert config.machines
    _, inference_machines = config.machines
    if not inference_machines:
        raise InputError("this run starts no inference server: it is SFT, or has inference.url.")
    run_inference_machine(config, own_address, wait)


def _prepare_machine(request: TrainRequest, address: str | None) -> tuple[Config, Address]:
    """Sets this process's variables. Returns the config as one that spans machines, and this machine's address."""
    config = request.config
    if not config.output_dir:
        raise InputError("the services meet in the run folder. Name one that every machine has: --output-dir DIR")
    if request.dry_run:
        raise InputError("--dry-run is for one machine. Try: rl @ FILE --dry-run")
    own_address = Address.find(address)
    if config.slurm:
        apply_secrets()
    apply_env_files(config.env_file)
    trainer = config.trainer.model_copy(update={"machines": config.trainer.machines or 1})
    return config.model_copy(update={"trainer": trainer}), own_address
