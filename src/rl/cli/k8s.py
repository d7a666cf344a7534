"""`rl k8s`: prints the manifests of a run. It contacts no cluster."""

import argparse
import hashlib
import re
import shlex
import sys
from pathlib import Path

import yaml

from rl.cli.train import read_request
from rl.jobs.gpu_count import check_gpus
from rl.jobs.k8s import SHARED, manifests
from rl_core.config.load import read_env_files
from rl_core.errors import InputError
from rl_core.run.folder import run_name


def k8s_command(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "rl k8s",
        usage="rl k8s @ FILE --k8s.image IMAGE [--key value ...] | kubectl apply -f -",
        description="Prints the manifests of a run. `rl --help` lists the keys of [k8s].",
        allow_abbrev=False,
    )
    config = read_request(parser.parse_known_args(arguments)[1], sft=None).config
    if not (config.k8s and config.k8s.image):
        raise InputError("name the image that you built from Tercet's Dockerfile, as in: --k8s.image REGISTRY/tercet:1")
    name = "rl-" + (re.sub(r"[^a-z0-9]+", "-", run_name(config).lower())[:36].strip("-") or "run")
    if not config.name:  # else two experiments on one environment would share their objects and their run folder
        name += f"-{hashlib.sha256(config.to_toml().encode()).hexdigest()[:6]}"
    check_gpus(config, config.k8s.gpus, "k8s.gpus")
    paths = [config.model, config.start_from, config.sft and config.sft.data, *(env.id for env in config.env)]
    for path in [*paths, config.loss.name.rpartition(":")[0]]:
        if path and Path(path).expanduser().exists() and not path.startswith(f"{SHARED}/"):
            print(
                f'warning: "{path}" is on this machine. The pods need it in the image or under {SHARED}.',
                file=sys.stderr,
            )
    if config.env_file:
        command = ["kubectl", "create", "secret", "generic", f"{name}-env"]
        names = ", ".join(read_env_files(config.env_file))
        command += [f"--from-env-file={path}" for path in config.env_file]
        print(f"The pods wait for {names}. Provide them with: {shlex.join(command)}", file=sys.stderr)
    print(yaml.safe_dump_all(manifests(config, name), sort_keys=False, explicit_start=True), end="")
