"""On one GPU the plan takes the first that fits: both resident, then taking turns. It only suggests 4 bits."""

import pytest

from rl.models.start import describe_start
from rl.planning.devices import Gpu, Machine
from rl.planning.memory import GIB
from rl.planning.placement import place
from rl_checks import shapes
from rl_core.config import Config
from rl_core.errors import InputError


@pytest.fixture
def planned(tmp_path):
    def plan(shape, gib, host_gib=64, **settings):
        config, model = describe_start(
            Config(model=str(shapes.write_config(shape, tmp_path)), env=[{"id": "e"}], **settings)
        )
        free = int((gib - 0.5) * GIB)  # a card never has all of its memory free
        return place(config, Machine([Gpu(0, "", "", gib * GIB, free, (8, 9))], 8, host_gib * GIB), model), model

    return plan


@pytest.mark.parametrize(
    ("shape", "gib", "settings"),
    [("Qwen3-4B", 16, {}), ("Qwen3-8B", 24, {}), ("Qwen3-14B", 24, {"quantization": "nf4"})],
)
def test_it_fits_by_turns_with_a_cache_for_a_whole_group(shape, gib, settings, planned):
    found, model = planned(shape, gib, **settings)
    assert (found.shortage, found.sizes.takes_turns, found.dtype, found.backend) == ("", True, "bfloat16", "vllm")
    group_tokens = 4096 + 3 * 1024  # the longest rollout, and three more replies
    assert found.sizes.cache_bytes >= group_tokens * model.layers * 2 * 8 * 128 * 2
    for service, other in (("trainer", "inference"), ("inference", "trainer")):
        assert sum(found.needs[service].values()) + found.idle_needs[other] <= (gib - 0.5) * GIB


def test_they_stay_resident_if_they_can_or_must(planned):
    assert not planned("Qwen3-4B", 48)[0].sizes.takes_turns
    assert "the trainer needs" in planned("Qwen3-8B", 24, inference={"take_turns": False})[0].shortage
    with pytest.raises(InputError, match="take_turns needs LoRA"):
        planned("Qwen3-4B", 80, inference={"take_turns": True}, lora={"enabled": False})


def test_what_fits_only_in_4_bits_gets_the_arithmetic_and_the_suggestion(planned):
    shortage = planned("Qwen3-14B", 24)[0].shortage
    assert "of which 27.5 are weights" in shortage
    assert shortage.endswith('It does fit with quantization = "nf4", which rounds the base model to 4 bits.')
    assert "nf4" not in planned("Qwen3-14B", 8)[0].shortage


def test_too_little_host_memory_for_two_copies_is_warned_of(planned):
    assert "needs 31 GiB of host memory, and this machine has 16 free" in planned("Qwen3-8B", 24, 16)[0].caution


def test_smolvlm_with_one_tile_gets_the_embedded_engine_unless_another_vllm_is_named(seeing):
    def backend(**settings):
        config, model = describe_start(Config(model=str(seeing()[0]), env=[{"id": "e"}], **settings))
        return place(config, Machine([Gpu(0, "", "", 24 * GIB, 24 * GIB, (8, 9))], 8, 64 * GIB), model).backend

    for processor in ({"do_image_splitting": False}, {"size": {"longest_edge": 16}}):
        assert backend(images={"processor": processor}) == "embedded"
        assert backend(images={"processor": processor}, inference={"version": "0.32.0"}) == "vllm"
    assert backend() == "vllm"
