"""What needs no API server. `tests/system` has the rest."""

import pytest
import yaml

from rl.cli import main
from support.runs import ROOT, rl

NAME = "Ünï: ${x}\n---"


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    (secrets := tmp_path_factory.mktemp("k8s") / "a.env").write_text("HF_TOKEN=hunter2hunter2\n")
    flags = ["--k8s.image", "example/tercet:1", "--env-file", secrets, "--name", NAME]
    return rl("k8s", "@", ROOT / "configs/two-nodes.toml", *flags).stdout


def named(printed, kind, name):
    (found,) = (
        each for each in yaml.safe_load_all(printed) if (each["kind"], each["metadata"]["name"]) == (kind, name)
    )
    return found


def command_of(printed, pod, root):
    """Does what a kubelet would: mounts the ConfigMaps under `root`, and puts the pod's fields into its arguments."""
    (container,) = pod["containers"]
    mounts = {each["name"]: each["mountPath"] for each in container["volumeMounts"]}
    for volume in (each for each in pod["volumes"] if "configMap" in each):
        (folder := root / mounts[volume["name"]].lstrip("/")).mkdir()
        for file, text in named(printed, "ConfigMap", volume["configMap"]["name"])["data"].items():
            (folder / file).write_text(text, encoding="utf-8")
    fields = {"POD_IP": "127.0.0.1", "JOB_COMPLETION_INDEX": "0"}
    words = [f"{root}{word}" if word.startswith("/") else word for word in container["args"]]
    for name in (each["name"] for each in container["env"] if "valueFrom" in each):
        words = [word.replace(f"$({name})", fields[name]) for word in words]
    return words


@pytest.mark.parametrize("role", ["orchestrator", "trainer", "inference"])
def test_a_pods_command_starts_its_service_with_the_config(role, printed, tmp_path, monkeypatch):
    started = []

    def note(service):
        return lambda config, *_: started.append((service, config))

    monkeypatch.setattr("rl.launch.launcher.launch", note("orchestrator"))
    monkeypatch.setattr("rl.cluster.machines.run_trainer_machine", note("trainer"))
    monkeypatch.setattr("rl.cluster.machines.run_inference_machine", note("inference"))
    main.run(command_of(printed, named(printed, "Job", f"rl-n-x-{role}")["spec"]["template"]["spec"], tmp_path))
    ((service, config),) = started
    assert (service, config.output_dir, config.name, config.slurm) == (role, "/shared/outputs/rl-n-x", NAME, None)


def test_secrets_reach_the_pods_and_are_not_printed(printed):
    (container,) = named(printed, "Job", "rl-n-x-trainer")["spec"]["template"]["spec"]["containers"]
    assert [each["secretRef"]["name"] for each in container["envFrom"]] == ["rl-n-x", "rl-n-x-env"]
    assert "hunter2" not in printed
