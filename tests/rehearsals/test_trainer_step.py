"""The trainer's step at full size on fake CUDA tensors, and the plan against the peak that MemTracker finds there."""

import pytest

from support.rehearsal import rehearse

FLAGSHIP = ("gsm8k", "Qwen2.5-1.5B")
ALL_WEIGHTS = ("--lora.enabled", "false")


@pytest.fixture(scope="module")
def flagship(case, tmp_path_factory):
    cases = {
        "as it is": case(*FLAGSHIP, 1, 24),
        "eight ranks": case(*FLAGSHIP, 8, 24, *ALL_WEIGHTS, "--trainer.ranks", 8, layers=4),
        "on a T4": case(*FLAGSHIP, 1, 15, layers=2, capability=75),
        "algorithms": case(*FLAGSHIP, 1, 24, "--optimizer.name", "muon", layers=2, algorithms="opd+echo"),
    }
    for fault in ("a tensor left on the CPU", "a changed shape"):
        cases[fault] = case(*FLAGSHIP, 1, 24, layers=2, fault=fault)
    return rehearse("trainer_step", cases, tmp_path_factory.mktemp("rehearsal"))


def passed(result):
    assert "error" not in result, result["error"]
    return result


def test_the_flagship_recomputes_nothing_on_24_gib_and_the_plan_is_within_a_tenth_of_its_peak(flagship):
    found = passed(flagship["as it is"])
    print(found)
    assert (found["recomputed_blocks"], "FlashAttention" in found["fast_paths"]) == (0, True)
    assert found["planned_gib"] == pytest.approx(found["peak_gib"], rel=0.1)


def test_a_step_runs_as_one_of_eight_ranks_with_all_weights(flagship):
    assert passed(flagship["eight ranks"])["ranks"] == 8


def test_a_t4_steps_without_flash_attention(flagship):
    assert passed(flagship["on a T4"])["fast_paths"] == ["chunked head", "fused adapter", "packing"]


def test_a_step_runs_with_muon_a_teachers_values_and_the_environments_tokens(flagship):
    assert passed(flagship["algorithms"])["peak_gib"] > 0


def test_a_planted_fault_fails_the_rehearsal(flagship):
    assert "device" in flagship["a tensor left on the CPU"]["error"].splitlines()[-1]
    assert "same reduction dim" in flagship["a changed shape"]["error"].splitlines()[-1]


@pytest.mark.tier(3)
@pytest.mark.parametrize(
    "settings",
    [
        ("2-gpus", "Qwen3-4B", 2, 24),
        ("2-gpus", "Qwen3-4B", 1, 80),
        ("2-gpus", "Qwen3-4B", 2, 24, "--max-seq-len", 8192),
        ("8-gpus", "Qwen3-4B", 8, 80),
        ("8-gpus", "Qwen3-4B", 8, 80, "--trainer.ranks", 8),
        (*FLAGSHIP, 8, 24, *ALL_WEIGHTS, "--trainer.ranks", 8),
        ("two-nodes", "Qwen3-30B-A3B", 8, 80),
    ],
    ids=lambda settings: " ".join(map(str, settings)),
)
def test_the_other_gpu_configs_step_and_the_plan_is_within_a_tenth_of_their_peak(settings, case, tmp_path):
    found = passed(rehearse("trainer_step", {"only": case(*settings)}, tmp_path)["only"])
    print(found)
    assert found["planned_gib"] == pytest.approx(found["peak_gib"], rel=0.1)
