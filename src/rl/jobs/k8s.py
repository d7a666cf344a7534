"""Builds the Kubernetes manifests of a run."""

import hashlib
import re
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl_core.config import Config
from rl_core.config.load import read_env_files
from rl_core.errors import InputError, NothingToLearn
from rl_core.network.auth import RUN_KEY
from rl_core.run.folder import run_name

# These are paths and a port within each pod.
SHARED_VOLUME = "/shared"
CONFIG_FILE = Path("/settings/config.toml")
PULSE_FILE = "/tmp/pulse"  # `rl` touches it while it is alive
PORT = 7000

GRACE_SECONDS = 300  # between SIGTERM and SIGKILL, to finish a step and save it
USER_ID = 1000  # as in the Dockerfile

Manifest = dict[str, Any]


@dataclass
class PodRole:
    """What the pods of one Kubernetes Job do."""

    name: str
    arguments: list[str]  # of `rl`
    gpus: int  # of each pod
    pods: int = 1
    secret_names: list[str] = field(default_factory=list)  # of the Secrets that become its variables
    listens: bool = False  # on PORT


def object_name(config: Config) -> str:
    """Returns the name that the run's Kubernetes objects have, or begin with."""
    slug = re.sub(r"[^a-z0-9]+", "-", run_name(config).lower())[:36].strip("-")
    name = f"rl-{slug or 'run'}"
    if not config.name:  # else two experiments on one environment would share their objects and their run folder
        name += "-" + hashlib.sha256(config.to_toml().encode()).hexdigest()[:6]
    return name


def env_secret_name(name: str) -> str:
    """Returns the name of the Secret that the user creates from env_file."""
    return f"{name}-env"


def manifests(config: Config, name: str) -> list[Manifest]:
    """Returns every object of the run, with the Jobs last."""
    assert config.k8s
    objects = []
    if not config.k8s.claim:
        objects.append(_volume_claim(config, name))
    objects += [_config_map(config, name), _network_policy(name)]
    if config.machines:
        # It is immutable, so that applying the manifests again cannot change the key under a live run.
        objects.append(_object("v1", "Secret", name, name, immutable=True, stringData={RUN_KEY: secrets.token_hex(32)}))
    return objects + [_job(config, name, role) for role in _roles(config, name)]


def _roles(config: Config, name: str) -> list[PodRole]:
    assert config.k8s
    gpus = config.k8s.gpus
    settings = ["@", str(CONFIG_FILE)]
    env_secrets = [env_secret_name(name)] if config.env_file else []
    if not config.machines:
        return [PodRole("run", [*settings, "--resume-if-any"], gpus, secret_names=env_secrets)]

    def service(role: str, flags: list[str], gpus: int, pods: int, listens: bool) -> PodRole:
        arguments = [role, *settings, "--address", f"$(POD_IP):{PORT}", *flags]
        return PodRole(role, arguments, gpus, pods, [name, *env_secrets], listens)

    trainer_machines, inference_machines = config.machines
    roles = [
        service("orchestrator", ["--resume-if-any"], gpus=0, pods=1, listens=True),
        service("trainer", ["--wait", "--machine", "$(JOB_COMPLETION_INDEX)"], gpus, trainer_machines, listens=False),
    ]
    if inference_machines:
        roles.append(service("inference", ["--wait"], gpus, inference_machines, listens=True))
    return roles


def _volume_claim(config: Config, name: str) -> Manifest:
    assert config.k8s
    spec: Manifest = {
        "accessModes": ["ReadWriteMany" if config.machines else "ReadWriteOnce"],
        "resources": {"requests": {"storage": f"{config.k8s.storage_gib}Gi"}},
    }
    if config.k8s.storage_class:
        spec["storageClassName"] = config.k8s.storage_class
    return _object("v1", "PersistentVolumeClaim", name, name, spec=spec)


def _config_map(config: Config, name: str) -> Manifest:
    folder = Path(SHARED_VOLUME, config.output_dir or f"outputs/{name}")
    if not folder.is_relative_to(SHARED_VOLUME) or ".." in folder.parts:
        raise InputError(f'output_dir must be on the shared volume: a relative path, or one under "{SHARED_VOLUME}".')
    for_pods = config.model_copy(update={"output_dir": str(folder), "env_file": [], "slurm": None})
    return _object("v1", "ConfigMap", name, name, data={CONFIG_FILE.name: for_pods.to_toml()})


def _network_policy(name: str) -> Manifest:
    """Returns a policy that lets only the run's own pods reach one another."""
    run_pods = {"matchLabels": _labels(name)}
    spec = {"podSelector": run_pods, "policyTypes": ["Ingress"], "ingress": [{"from": [{"podSelector": run_pods}]}]}
    return _object("networking.k8s.io/v1", "NetworkPolicy", name, name, spec=spec)


def _job(config: Config, name: str, role: PodRole) -> Manifest:
    retry_would_not_help = [InputError.status, NothingToLearn.status]
    failure_rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": retry_would_not_help}},
    ]
    spec = {
        "completionMode": "Indexed",
        "completions": role.pods,
        "parallelism": role.pods,
        "backoffLimit": (config.max_restarts + 1) * role.pods,
        "podFailurePolicy": {"rules": failure_rules},
        "template": {"metadata": {"labels": _labels(name)}, "spec": _pod(config, name, role)},
    }
    return _object("batch/v1", "Job", name, f"{name}-{role.name}", spec=spec)


def _pod(config: Config, name: str, role: PodRole) -> Manifest:
    assert config.k8s
    return {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": GRACE_SECONDS,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # a service called "rl-x" or "vllm" would set RL_* or VLLM_PORT
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER_ID,
            "fsGroup": USER_ID,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [_container(config, role)],
        "volumes": [
            {"name": "shared", "persistentVolumeClaim": {"claimName": config.k8s.claim or name}},
            {"name": "settings", "configMap": {"name": name}},
            {"name": "memory", "emptyDir": {"medium": "Memory"}},
        ],
    }


def _container(config: Config, role: PodRole) -> Manifest:
    assert config.k8s
    pulse_is_recent = f"find {PULSE_FILE} -mmin -1 | grep -q ."
    probe = {"exec": {"command": ["sh", "-c", pulse_is_recent]}, "timeoutSeconds": 10}
    container = {
        "name": "rl",
        "image": config.k8s.image,
        "args": role.arguments,
        "env": _variables(config),
        "envFrom": [{"secretRef": {"name": secret}} for secret in role.secret_names],
        "resources": {
            "requests": {"cpu": max(2, 4 * role.gpus), "memory": f"{max(4, 12 * role.gpus)}Gi"},
            "limits": {"nvidia.com/gpu": role.gpus} if role.gpus else {},
        },
        "volumeMounts": [
            {"name": "shared", "mountPath": SHARED_VOLUME},
            {"name": "settings", "mountPath": str(CONFIG_FILE.parent), "readOnly": True},
            {"name": "memory", "mountPath": "/dev/shm"},  # NCCL and vLLM need more than the usual 64 MiB
        ],
        "startupProbe": probe | {"periodSeconds": 5, "failureThreshold": 60},
        "livenessProbe": probe | {"periodSeconds": 30, "failureThreshold": 10},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    if role.listens:  # the probe only connects, since no route answers without the key
        container["readinessProbe"] = {"tcpSocket": {"port": PORT}}
    return container


def _variables(config: Config) -> list[Manifest]:
    fixed = {"HF_HOME": f"{SHARED_VOLUME}/huggingface", "TERCET_PULSE": PULSE_FILE}
    if config.env_file:
        fixed["TERCET_SECRETS"] = " ".join(read_env_files(config.env_file))
    from_pod = {
        "POD_IP": "status.podIP",
        "JOB_COMPLETION_INDEX": "metadata.annotations['batch.kubernetes.io/job-completion-index']",
    }
    variables: list[Manifest] = [{"name": key, "value": value} for key, value in fixed.items()]
    variables += [{"name": key, "valueFrom": {"fieldRef": {"fieldPath": path}}} for key, path in from_pod.items()]
    return variables


def _object(api_version: str, kind: str, run: str, name: str, **body: Any) -> Manifest:
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, "labels": _labels(run)}} | body


def _labels(run: str) -> dict[str, str]:
    return {"app.kubernetes.io/name": "tercet", "app.kubernetes.io/instance": run}
