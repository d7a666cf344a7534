"""The manifests, before a real API server. It needs conda-forge's kubernetes-server, kubernetes-client and etcd."""

import os
import shutil
import socket
import subprocess
import time

import pytest

from support.runs import ROOT, rl


def manifests(config, *flags):
    return rl("k8s", "@", ROOT / "configs" / config, "--k8s.image", "example/tercet:1", *flags).stdout


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    if not all(map(shutil.which, ["kube-apiserver", "kubectl", "etcd"])):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("kube-apiserver, kubectl and etcd must be on PATH")
    folder, held = tmp_path_factory.mktemp("k8s"), [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
    store, peer, api = [(each.getsockname()[1], each.close())[0] for each in held]
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True)
    (folder / "tokens").write_text("token,tester,1,system:masters\n")
    commands = [
        f"etcd --data-dir data --listen-client-urls http://127.0.0.1:{store} "
        f"--listen-peer-urls http://127.0.0.1:{peer} --advertise-client-urls http://127.0.0.1:{store}",
        f"kube-apiserver --etcd-servers http://127.0.0.1:{store} --bind-address 127.0.0.1 --secure-port {api} "
        "--advertise-address 127.0.0.1 --endpoint-reconciler-type none --cert-dir . --token-auth-file tokens "
        "--service-account-key-file key --service-account-signing-key-file key --service-account-issuer tests",
    ]
    daemons = [subprocess.Popen(command.split(), cwd=folder) for command in commands]

    def kubectl(*words, text=None):
        access = [
            "--kubeconfig=/dev/null",
            f"--server=https://127.0.0.1:{api}",
            "--token=token",
            "--insecure-skip-tls-verify",
        ]
        command = ["kubectl", *access, f"--cache-dir={folder}", *words]
        return subprocess.run(command, input=text, capture_output=True, text=True)

    try:
        deadline = time.monotonic() + 120
        while kubectl("get", "namespace", "default").returncode:
            assert time.monotonic() < deadline
            time.sleep(1)
        kubectl("label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted")
        yield kubectl
    finally:
        for daemon in daemons:
            daemon.kill()
            daemon.wait()


@pytest.mark.parametrize(("config", "jobs"), [("gsm8k.toml", 1), ("two-nodes.toml", 3), ("sft.toml", 1)])
def test_the_api_server_accepts_them_strictly_and_without_a_warning(config, jobs, kubectl):
    apply, text = ["apply", "--validate=strict", "--warnings-as-errors", "-f", "-"], manifests(config)
    done = kubectl(*apply, text=text)
    assert (done.returncode, done.stdout.count("job.batch/")) == (0, jobs), done.stderr
    assert "unknown field" in kubectl(*apply, text=text.replace("livenessProbe", "lifeProbe")).stderr
