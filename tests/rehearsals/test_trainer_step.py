"""The trainer's step at full size on fake CUDA tensors, and the plan against the peak that MemTracker finds there."""

import pytest

from rl.planning.memory import GIB, RUNTIME, VLLM_ASLEEP
from support.rehearsal import rehearse

FLAGSHIP = ("gsm8k", "Qwen2.5-1.5B")
DEFAULT_SIZES = ("--max-seq-len", 4096, "--sampling.max-tokens", 1024, "--lora.r", 32, "--batch-size", 32)
ALL_WEIGHTS = ("--lora.enabled", "false")


@pytest.fixture(scope="module")
def flagship(case, seeing, tmp_path_factory):
    cases = {
        "as it is": case(*FLAGSHIP, 1, 24),
        "eight ranks": case(*FLAGSHIP, 8, 24, *ALL_WEIGHTS, "--trainer.ranks", 8, layers=4),
        "on a T4": case(*FLAGSHIP, 1, 15, layers=2, capability=75),
        "nf4": case(*FLAGSHIP, 1, 24, "--quantization", "nf4", "--inference.take-turns", "true", layers=2),
        "images": case(*FLAGSHIP, 1, 24, "--model", seeing("qwen2_5_vl")[0]),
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


def test_a_step_runs_with_an_image(flagship):
    assert "FlashAttention" in passed(flagship["images"])["fast_paths"]


def test_a_step_runs_in_4_bits_after_the_base_has_left_the_device_and_come_back(flagship):
    assert "fused adapter" in passed(flagship["nf4"])["fast_paths"]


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


@pytest.mark.tier(3)
@pytest.mark.parametrize(
    ("shape", "gib", "bits"), [("Qwen3-4B", 16, "none"), ("Qwen3-8B", 24, "none"), ("Qwen3-14B", 24, "nf4")]
)
def test_a_model_that_takes_turns_peaks_as_planned_and_leaves_room_for_sleeping_vllm(shape, gib, bits, case, tmp_path):
    settings = case("quickstart", shape, 1, gib, *DEFAULT_SIZES, "--quantization", bits)
    found = passed(rehearse("trainer_step", {"only": settings}, tmp_path)["only"])
    print(found)
    assert found["takes_turns"]
    assert found["planned_gib"] == pytest.approx(found["peak_gib"], rel=0.1)
    assert found["peak_gib"] + (RUNTIME["cuda"] + VLLM_ASLEEP) / GIB < gib - 0.5
