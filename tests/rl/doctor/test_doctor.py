"""The checks of the machine, with a stand-in nvidia-smi."""

import json
import os
import shutil
import socket

import pytest

from rl.doctor import free_space, nccl
from rl.doctor.cuda import check_compiler, torch_cuda_version
from rl.planning.devices import Gpu
from rl_core.config import Config
from support.runs import ROOT, rl

pytestmark = pytest.mark.skipif(not torch_cuda_version(), reason="this torch has no CUDA")
FLAGSHIP = ("@", ROOT / "configs/gsm8k.toml")
PAIR = [Gpu(index, "", "", 0, 0) for index in range(2)]


@pytest.fixture
def hub():
    """A port that stands for the Hub. A connection to it would wait in its queue."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


@pytest.fixture
def machine(tmp_path, hub):
    """machine(...) gives the variables of a machine with one 24 GiB GPU."""

    def machine(driver="580.65", compiler=True, free_mib=24000):
        (tools := tmp_path / "tools").mkdir(exist_ok=True)
        (tools / "nvidia-smi").write_text(f"#!/bin/sh\necho '0, GPU-a, RTX 4090, 24564, {free_mib}, 8.9, {driver}'\n")
        (tools / "nvidia-smi").chmod(0o755)
        (tools / "libcuda.so.1").touch()  # which hides the real driver's, if there is one
        return {
            "PATH": os.pathsep.join([str(tools), *([os.environ["PATH"]] if compiler else [])]),
            "LD_LIBRARY_PATH": str(tools),
            "CUDA_VISIBLE_DEVICES": "0",
            "CC": "",
            "FORKSERVER": "",  # a fork has read the Hub's variables already
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}",
            "HF_HUB_ETAG_TIMEOUT": "1",
            "HF_HOME": str(tmp_path / "cache"),
        }

    return machine


def findings(*arguments, **options):
    return {
        each["check"]: each for each in json.loads(rl("doctor", *arguments, "--json", **options).stdout)["findings"]
    }


@pytest.mark.parametrize(
    ("fault", "cure"), [({"driver": "470.82"}, "Update the driver"), ({"compiler": False}, "build-essential")]
)
@pytest.mark.parametrize("command", [FLAGSHIP, ("eval", *FLAGSHIP)], ids=["train", "eval"])
def test_a_run_that_cannot_work_is_refused_before_any_download(command, fault, cure, machine, hub, tmp_path):
    assert cure in rl(*command, cwd=tmp_path, variables=machine(**fault), status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["tools"]
    with pytest.raises(BlockingIOError):
        hub.accept()


def test_a_sound_machine_passes_and_a_busy_gpu_only_warns(machine):
    found = findings(variables=machine(free_mib=4000))
    assert {check: each["level"] for check, each in found.items() if check != "disk"} == {
        "driver": "ok",
        "compiler": "ok",
        "shared memory": "ok",
        "GPU memory": "warning",
    }


def test_only_what_the_engine_needs_is_an_error(machine):
    variables = machine(compiler=False)
    assert findings(*FLAGSHIP, variables=variables, status=2)["compiler"]["level"] == "error"
    assert findings(*FLAGSHIP, "--inference.backend", "embedded", variables=variables)["compiler"]["level"] == "warning"
    assert "driver" not in findings(*FLAGSHIP, "--device", "cpu", variables=machine(driver="550.54"))


def test_a_python_without_its_header_is_named(tmp_path):
    (python := tmp_path / "python").write_text(f"#!/bin/sh\necho {tmp_path}\n")
    python.chmod(0o755)
    found = check_compiler(str(python), for_vllm=True)
    assert (found.level, "Python.h" in found.text, "python3-dev" in found.cure) == ("error", True, True)


def test_a_full_disk_and_dockers_shared_memory_are_named(monkeypatch):
    small = shutil.disk_usage("/")._replace(free=64 * 2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: small)
    config = Config(model="Nobody/Model-7B", env=[{"id": "e"}])
    assert {each.level for each in free_space.check_disks(config, trains=True)} == {"warning"}
    assert (free_space.check_shared_memory(1).level, "--shm-size" in free_space.check_shared_memory(2).cure) == (
        "ok",
        True,
    )


@pytest.mark.tier(2)
def test_a_real_all_reduce_passes():
    assert nccl.check_all_reduce(PAIR, "cpu").level == "ok"


@pytest.mark.tier(2)
def test_an_all_reduce_that_hangs_ends_at_its_deadline_with_the_cure(tmp_path, monkeypatch):
    (tmp_path / "hanging.py").write_text(
        "import os, sys, time, torch.distributed, trainer.all_reduce_check as check\n"
        "if not os.environ.get('NCCL_P2P_DISABLE'):\n"
        "    torch.distributed.all_reduce = lambda values: time.sleep(1000)\n"
        "check.main(*sys.argv[2:])\n"
    )
    monkeypatch.setattr(nccl, "START", [nccl.START[0], tmp_path / "hanging.py"])
    monkeypatch.setattr(nccl, "DEADLINE_SECONDS", 5)
    found = nccl.check_all_reduce(PAIR, "cpu")
    assert (found.level, "hangs" in found.text) == ("error", True)
    assert found.cure.endswith("export NCCL_P2P_DISABLE=1")
