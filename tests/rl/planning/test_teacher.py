from dataclasses import replace
from pathlib import Path

import pytest

from rl.models.model_info import ModelInfo
from rl.models.teacher import TeacherModel
from rl.planning.devices import Gpu, Machine
from rl.planning.teacher import place_with_teacher
from rl_core.config import Config

GIB = 2**30
STUDENT = ModelInfo(Path(), 1_500_000_000, 28, 1536, 12, key_value_heads=2, intermediate_size=8960, vocabulary=151_936)
CONFIG = Config(model="m", env=[{"id": "e"}], loss={"name": "opd"}, teacher={"model": "t"}, max_seq_len=1024)


def plan(gpus, gib, teacher_billions=7):
    machine = Machine([Gpu(index, "", "GPU", gib * GIB, gib * GIB) for index in range(gpus)], 16, 64 * GIB)
    teacher = TeacherModel("t", replace(STUDENT, parameters=teacher_billions * 10**9), None, 1024)
    return place_with_teacher(CONFIG, machine, STUDENT, teacher)


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_teacher_shares_the_first_gpu_and_all_that_is_on_it_fits(gpus):
    placement = plan(gpus, 48)
    trainer_bytes = sum(placement.needs["trainer"].values()) if gpus == 1 else 0
    assert (placement.shortage, [gpu.index for gpu in placement.teacher.inference_gpus]) == ("", [0])
    assert 14 * 10**9 < placement.teacher.inference_bytes < 20 * GIB
    assert placement.teacher.inference_bytes + placement.inference_bytes + trainer_bytes <= 48 * GIB


def test_among_three_gpus_the_teacher_has_its_own():
    placement = plan(3, 24)
    used = placement.teacher.inference_gpus, placement.inference_gpus, placement.trainer_gpus
    assert [[gpu.index for gpu in gpus] for gpus in used] == [[0], [1], [2]]


def test_a_shortage_names_the_teacher():
    assert "serve it elsewhere" in plan(4, 24, teacher_billions=32).shortage
    assert plan(1, 24).shortage.startswith("The teacher takes")
