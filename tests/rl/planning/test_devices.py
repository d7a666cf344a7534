import pytest

from rl.planning.devices import Gpu, find_machine, visible_gpus
from rl.planning.memory import GIB
from rl_core.errors import InputError

THREE_GPUS = [Gpu(index, f"GPU-{index}a-ffff", "card", GIB, GIB) for index in range(3)]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [(None, [0, 1, 2]), ("", []), ("2, 0", [2, 0]), ("GPU-1a-ffff,GPU-2", [1, 2]), ("1,-1,0", [1])],
)
def test_cuda_visible_devices_takes_indices_and_uuids(setting, expected):
    assert [gpu.index for gpu in visible_gpus(THREE_GPUS, setting)] == expected


@pytest.mark.parametrize("setting", ["3", "0,0", "GPU-", "MIG-1"])
def test_a_wrong_cuda_visible_devices_is_refused(setting):
    with pytest.raises(InputError, match="CUDA_VISIBLE_DEVICES"):
        visible_gpus(THREE_GPUS, setting)


def test_gpus_are_read_from_nvidia_smi(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(
        "#!/bin/sh\necho '0, GPU-a, One, 2048, 1024, 7.5, 550.1'\necho '1, GPU-b, Two, 8, 4, 10.0, 550.1'\n"
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a")
    assert find_machine().gpus == [Gpu(0, "GPU-a", "One", 2 * GIB, GIB, (7, 5), "550.1")]
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'version mismatch'; exit 18")
    assert "version mismatch" in find_machine().nvidia_smi_error
