"""`rl k8s` prints the manifests of a run. It contacts no cluster."""

import shlex
import sys
from pathlib import Path
from typing import Any

import click
import yaml

from rl.cli.config_arguments import ConfigArguments, ConfigCommand
from rl.cli.options import start_options
from rl.cli.train_request import read_request
from rl.jobs.gpu_count import check_gpus
from rl.jobs.k8s import SHARED_VOLUME, env_secret_name, manifests, object_name
from rl.printing import print_warning
from rl_core.config import Config
from rl_core.config.cautions import named_plugins
from rl_core.config.load import read_env_files
from rl_core.errors import InputError


@click.command(cls=ConfigCommand)
@start_options(hide=("--dry-run", "--resume-if-any"))
def k8s_command(arguments: ConfigArguments, **start: Any) -> None:
    """Prints the Kubernetes manifests of a run. `rl --help` lists the keys of [k8s].

    Use it as: rl k8s @ FILE --k8s.image IMAGE | kubectl apply -f -
    """
    config = read_request(arguments, **start).config
    if not (config.k8s and config.k8s.image):
        raise InputError("name the image that you built from Tercet's Dockerfile, as in: --k8s.image REGISTRY/tercet:1")
    check_gpus(config, config.k8s.gpus, "k8s.gpus")
    name = object_name(config)
    _warn_of_local_paths(config)
    if config.env_file:
        _explain_env_secret(config.env_file, name)
    print(yaml.safe_dump_all(manifests(config, name), sort_keys=False, explicit_start=True), end="")


def _warn_of_local_paths(config: Config) -> None:
    sft_data = config.sft.data if config.sft else None
    plugin_files = [name.rpartition(":")[0] for _, name in named_plugins(config).values()]
    for path in [config.model, config.start_from, sft_data, *(env.id for env in config.env), *plugin_files]:
        if path and Path(path).expanduser().exists() and not path.startswith(f"{SHARED_VOLUME}/"):
            print_warning(f'"{path}" is on this machine. The pods need it in the image or under {SHARED_VOLUME}.')


def _explain_env_secret(env_files: list[str], name: str) -> None:
    """Says how to give the pods the variables of env_file, whose values are never printed."""
    variables = ", ".join(read_env_files(env_files))
    command = ["kubectl", "create", "secret", "generic", env_secret_name(name)]
    command += [f"--from-env-file={path}" for path in env_files]
    print(f"The pods wait for {variables}. Provide them with: {shlex.join(command)}", file=sys.stderr)
