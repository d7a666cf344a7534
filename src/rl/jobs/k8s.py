"""Builds the Kubernetes manifests of a run."""

import secrets
from pathlib import Path
from typing import Any

from rl_core.config import Config
from rl_core.config.load import read_env_files
from rl_core.errors import InputError
from rl_core.network.auth import RUN_KEY

SHARED, SETTINGS, PULSE, PORT = "/shared", "/settings/config.toml", "/tmp/pulse", 7000
GRACE_SECONDS = 300  # between SIGTERM and SIGKILL, to finish a step and save it
USER = 1000  # as in the Dockerfile

Manifest = dict[str, Any]


def manifests(config: Config, name: str) -> list[Manifest]:
    assert config.k8s
    folder = Path(SHARED, config.output_dir or f"outputs/{name}")
    if not folder.is_relative_to(SHARED) or ".." in folder.parts:
        raise InputError(f'output_dir must be on the shared volume: a relative path, or one under "{SHARED}".')
    stored = config.model_copy(update={"output_dir": str(folder), "env_file": [], "slurm": None})
    volume = {
        "accessModes": ["ReadWriteMany" if config.machines else "ReadWriteOnce"],
        "resources": {"requests": {"storage": f"{config.k8s.storage_gib}Gi"}},
    } | ({"storageClassName": config.k8s.storage_class} if config.k8s.storage_class else {})
    own = {"matchLabels": _labels(name)}
    only_each_other = {"podSelector": own, "policyTypes": ["Ingress"], "ingress": [{"from": [{"podSelector": own}]}]}
    found = [
        *[_object("v1", "PersistentVolumeClaim", name, name, spec=volume)] * (not config.k8s.claim),
        _object("v1", "ConfigMap", name, name, data={Path(SETTINGS).name: stored.to_toml()}),
        _object("networking.k8s.io/v1", "NetworkPolicy", name, name, spec=only_each_other),
    ]
    if not config.machines:
        return [*found, _job(config, name, "run", ["--resume-if-any"], config.k8s.gpus)]
    trainers, servers = config.machines
    address = ["--address", f"$(POD_IP):{PORT}"]
    waiting = [*address, "--wait"]
    return [
        *found,
        # Immutable, so that applying the manifests again cannot change the key under a live run.
        _object("v1", "Secret", name, name, immutable=True, stringData={RUN_KEY: secrets.token_hex(32)}),
        _job(config, name, "orchestrator", [*address, "--resume-if-any"], gpus=0),
        _job(config, name, "trainer", [*waiting, "--machine", "$(JOB_COMPLETION_INDEX)"], config.k8s.gpus, trainers),
        *[_job(config, name, "inference", waiting, config.k8s.gpus, servers)] * bool(servers),
    ]


def _job(config: Config, name: str, role: str, flags: list[str], gpus: int, pods: int = 1) -> Manifest:
    assert config.k8s
    index = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
    fields = {"POD_IP": "status.podIP", "JOB_COMPLETION_INDEX": index}
    variables = {"HF_HOME": f"{SHARED}/huggingface", "TERCET_PULSE": PULSE}
    if config.env_file:
        variables["TERCET_SECRETS"] = " ".join(read_env_files(config.env_file))
    alive = {"exec": {"command": ["sh", "-c", f"find {PULSE} -mmin -1 | grep -q ."]}, "timeoutSeconds": 10}
    container = {
        "name": "rl",
        "image": config.k8s.image,
        "args": [*[role] * (role != "run"), "@", SETTINGS, *flags],
        "env": [{"name": key, "value": value} for key, value in variables.items()]
        + [{"name": key, "valueFrom": {"fieldRef": {"fieldPath": path}}} for key, path in fields.items()],
        "envFrom": [
            {"secretRef": {"name": each}} for each in [name] * (role != "run") + [f"{name}-env"] * bool(config.env_file)
        ],
        "resources": {
            "requests": {"cpu": max(2, 4 * gpus), "memory": f"{max(4, 12 * gpus)}Gi"},
            "limits": {"nvidia.com/gpu": gpus} if gpus else {},
        },
        "volumeMounts": [
            {"name": "shared", "mountPath": SHARED},
            {"name": "settings", "mountPath": str(Path(SETTINGS).parent), "readOnly": True},
            {"name": "memory", "mountPath": "/dev/shm"},  # NCCL and vLLM need more than the usual 64 MiB
        ],
        "startupProbe": alive | {"periodSeconds": 5, "failureThreshold": 60},
        "livenessProbe": alive | {"periodSeconds": 30, "failureThreshold": 10},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    if role in ("orchestrator", "inference"):  # no route answers without the key
        container["readinessProbe"] = {"tcpSocket": {"port": PORT}}
    pod = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": GRACE_SECONDS,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # a service called "rl-x" or "vllm" would set RL_* or VLLM_PORT
        "securityContext": {"runAsNonRoot": True, "runAsUser": USER, "fsGroup": USER}
        | {"fsGroupChangePolicy": "OnRootMismatch", "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [container],
        "volumes": [
            {"name": "shared", "persistentVolumeClaim": {"claimName": config.k8s.claim or name}},
            {"name": "settings", "configMap": {"name": name}},
            {"name": "memory", "emptyDir": {"medium": "Memory"}},
        ],
    }
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [2, 3]}},  # a retry would not help
    ]
    job = {
        "completionMode": "Indexed",
        "completions": pods,
        "parallelism": pods,
        "backoffLimit": (config.max_restarts + 1) * pods,
        "podFailurePolicy": {"rules": rules},
        "template": {"metadata": {"labels": _labels(name)}, "spec": pod},
    }
    return _object("batch/v1", "Job", name, f"{name}-{role}", spec=job)


def _object(version: str, kind: str, run: str, name: str, **body: Any) -> Manifest:
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": _labels(run)}} | body


def _labels(run: str) -> dict[str, str]:
    return {"app.kubernetes.io/name": "tercet", "app.kubernetes.io/instance": run}
