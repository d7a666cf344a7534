"""vLLM's own CUDA wheel reads our command line and our variables, over a stand-in driver."""

import sys
from importlib.metadata import version
from importlib.util import find_spec

import pytest

from support.rehearsal import rehearse

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="vLLM is installed only on Linux")
FLAGSHIP = ("gsm8k", "Qwen2.5-1.5B")


@pytest.fixture(scope="module")
def flagship(case, seeing, tmp_path_factory):
    cases = {
        "as it is": case(*FLAGSHIP, 1, 24),
        "T4": case(*FLAGSHIP, 1, 15, capability=75),
        "B200": case(*FLAGSHIP, 1, 180, capability=100),
        "turns": case("gsm8k", "Qwen3-8B", 1, 24),
        "images": case(*FLAGSHIP, 1, 24, "--model", seeing("qwen3_vl")[0], "--images.processor.max_pixels", 1024),
        "a wrong flag": case(*FLAGSHIP, 1, 24, fault=["--max-loras", "--max-adapters"]),
        "a wrong value": case(*FLAGSHIP, 1, 24, fault=["32", "24"]),
    }
    return rehearse("vllm_command", cases, tmp_path_factory.mktemp("rehearsal"))


def accepted(result):
    assert "error" not in result, result["error"]
    return result


def test_it_accepts_the_flagship_with_the_plans_cache_and_an_fp32_head(flagship):
    found = accepted(flagship["as it is"])
    head = "torch.bfloat16" if version("vllm").startswith("0.19.") else "torch.float32"  # that one ignores the setting
    assert (found["dtype"], found["head_dtype"], found["eager"]) == ("torch.bfloat16", head, False)
    assert (found["cache"], found["lora_slots"], found["attention"]) == (found["planned_cache"], 5, None)


def test_it_accepts_the_eager_fallback(flagship):
    found = accepted(flagship["as it is"])
    assert (found["fallback"]["eager"], found["fallback"]["cache"]) == (True, found["cache"] // 2)


def test_a_t4_gets_fp16_and_a_b200_an_attention_backend_that_needs_no_nvcc(flagship):
    assert accepted(flagship["T4"])["dtype"] == "torch.float16"
    assert accepted(flagship["B200"])["attention"] == "FLASH_ATTN"


def test_it_accepts_the_settings_for_images(flagship):
    assert accepted(flagship["images"])["processor"] == {"max_pixels": 1024}


def test_it_accepts_sleep_mode(flagship):
    assert (accepted(flagship["turns"])["sleeps"], flagship["as it is"]["sleeps"]) == (True, False)


@pytest.mark.tier(3)
@pytest.mark.skipif(not find_spec("vllm_bnb_plugin"), reason="it needs the extra nf4")
def test_it_accepts_4_bits(case, tmp_path):
    cases = {"nf4": case("gsm8k", "Qwen3-14B", 1, 24, "--quantization", "nf4")}
    found = accepted(rehearse("vllm_command", cases, tmp_path)["nf4"])
    assert (found["quantization"], found["sleeps"], found["lora_slots"]) == ("bitsandbytes", True, 3)


def test_a_planted_fault_fails_the_rehearsal(flagship):
    assert all("SystemExit: 2" in flagship[name]["error"] for name in ("a wrong flag", "a wrong value"))


@pytest.mark.tier(3)
def test_it_accepts_the_other_gpu_configs(case, tmp_path):
    cases = {
        "2-gpus": case("2-gpus", "Qwen3-4B", 2, 24),
        "8-gpus": case("8-gpus", "Qwen3-4B", 8, 80, capability=90),
        "two-nodes": case("two-nodes", "Qwen3-30B-A3B", 8, 80, capability=90),
        "recurrent": case("gsm8k", "Qwen3.5-4B", 1, 48),
    }
    for name in ("alphabet-sort", "dataset", "math-python", "reverse-text", "wiki-search", "wordle"):
        cases[name] = case(name, "Qwen2.5-1.5B", 1, 24)
    found = {name: accepted(result) for name, result in rehearse("vllm_command", cases, tmp_path).items()}
    assert (found["8-gpus"]["lora_slots"], found["2-gpus"]["lora_slots"]) == (None, 5)
