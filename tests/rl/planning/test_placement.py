import json
from dataclasses import replace
from pathlib import Path

import pytest

from rl.models.model_info import ModelInfo, describe_model
from rl.planning.devices import Gpu, Machine
from rl.planning.memory import GIB
from rl.planning.placement import place
from rl_core.config import Config
from rl_core.config.load import load_config
from rl_core.errors import InputError

QWEN = ModelInfo(Path(), 1_540_000_000, 28, 1536, 12, False, 2, 128, intermediate_size=8960, vocabulary=151936)
SMALL = ModelInfo(Path(), 135_000_000, 30, 576, 9, False, 3, 64, intermediate_size=1536, vocabulary=49152)
LARGE = ModelInfo(Path(), 32_000_000_000, 64, 5120, 64, False, 8, 128, intermediate_size=25600, vocabulary=151936)


def gpus(count, size=24):
    return [Gpu(index, f"GPU-{index}a-ffff", "card", size * GIB, size * GIB - 2**29) for index in range(count)]


def placed(cards, model=QWEN, cores=16, **settings):
    return place(Config(model="m", env=[{"id": "e"}], **settings), Machine(cards, cores, 32 * GIB), model)


def test_the_gsm8k_config_shares_one_24_gb_gpu():
    config = load_config(["@", str(Path(__file__).parents[3] / "configs/gsm8k.toml")]).config
    found = place(config, Machine(gpus(1), 8, 32 * GIB), QWEN)
    assert (found.backend, found.dtype, found.shares_a_gpu) == ("vllm", "bfloat16", True)
    assert 8 * GIB < found.inference_bytes < 14 * GIB
    assert (found.shortage, found.caution, found.sizes.recomputed_blocks) == ("", "", 0)


@pytest.mark.parametrize(("count", "ranks", "serving"), [(2, None, 1), (3, None, 1), (8, None, 4), (8, 6, 2)])
def test_several_gpus_are_split(count, ranks, serving):
    found = placed(gpus(count), trainer={"ranks": ranks})
    assert (len(found.inference_gpus), found.ranks) == (serving, count - serving)
    assert found.inference_gpus + found.trainer_gpus == gpus(count)


def test_a_gpu_that_is_too_small_is_named():
    assert "GPU 0 has 7.5 GiB free" in placed(gpus(1, size=8)).shortage


def test_with_less_memory_the_budget_shrinks_before_blocks_are_recomputed():
    found = [placed(gpus(2, size)) for size in range(200, 7, -1)]
    choices = [(each.sizes.micro_batch_tokens, -each.sizes.recomputed_blocks) for each in found]
    assert choices == sorted(choices, reverse=True)
    assert choices[0][0] > 8192
    assert {tokens for tokens, blocks in choices if blocks} == {4096}


def test_what_the_plan_accepts_holds_the_tensors_that_memtracker_measured():
    """A pass of Qwen2.5-1.5B over 4,096 tokens peaks at 15.7 GiB, or at 9.2 with 18 blocks recomputed."""
    for size in range(8, 25):
        found = placed(gpus(2, size), trainer={"micro_batch_tokens": 4096})
        measured = 15.7 - (15.7 - 9.2) * found.sizes.recomputed_blocks / 18
        assert found.shortage or measured < size - 0.5
        assert size < 22 or (found.shortage, found.sizes.recomputed_blocks) == ("", 0)


def test_a_kv_cache_that_holds_less_than_a_group_does_not_fit():
    token = 2 * 28 * 2 * 128 * 2  # keys and values, layers, heads, their size, and bytes
    settings = {"max_seq_len": 32768, "rollouts_per_example": 16, "sampling": {"max_tokens": 32768}}
    config = Config(model="m", env=[{"id": "e"}], **settings)
    small, large = (place(config, Machine(gpus(1, size), 8, 32 * GIB), QWEN, "inference") for size in (12, 24))
    assert "inference needs about" in small.shortage  # though the weights take 3 GiB, and one rollout 0.9
    assert (large.shortage, large.sizes.cache_bytes >= 16 * 32768 * token) == ("", True)


def test_the_reference_model_and_every_lora_slot_are_counted():
    def trainer_bytes(**loss):
        found = placed(gpus(2, 200), lora={"enabled": False}, loss=loss, trainer={"micro_batch_tokens": 4096})
        return sum(found.needs["trainer"].values())

    assert trainer_bytes(kl_weight=0.1) - trainer_bytes() == pytest.approx(2 * QWEN.parameters, rel=0.2)
    adapter = 36_929_536 * 2  # PEFT's count for rank 32 on Qwen2.5-1.5B, in bf16. vLLM rounds rank 20 up to that
    slots = [placed(gpus(2), lora={"r": 20}, max_staleness=lag).needs["inference"]["adapter"] for lag in (0, 4)]
    assert slots == pytest.approx([3 * adapter, 7 * adapter], rel=0.01)


def test_a_recurrent_model_gets_no_more_requests_than_its_cache_has_states_for():
    state = 2**21  # of one layer and one request
    found = placed(gpus(1), replace(QWEN, recurrent_state_bytes=state), batch_size=256)
    assert (
        8
        <= found.sizes.requests
        <= found.sizes.cache_bytes // (28 * state)
        < placed(gpus(1), batch_size=256).sizes.requests
    )


def test_the_base_is_sharded_only_when_it_must_be():
    assert not placed(gpus(8, 80)).sizes.shard_base
    tight = placed(gpus(8, 48), LARGE)
    assert tight.sizes.shard_base
    assert not tight.shortage


def test_a_stated_budget_is_kept():
    assert placed(gpus(1), trainer={"micro_batch_tokens": 777}).sizes.micro_batch_tokens == 777


@pytest.mark.parametrize(("staleness", "threads"), [(0, (8, 4)), (2, (4, 2))])
def test_cpu_services_share_the_cores_only_when_they_overlap(staleness, threads):
    found = placed([], SMALL, cores=8, max_staleness=staleness, trainer={"ranks": 2})
    assert (found.backend, found.inference_threads, found.trainer_threads) == ("embedded", *threads)
    assert found.sizes.shared_cores == 8 * bool(staleness)


@pytest.mark.parametrize("inference", [{}, {"url": "http://server"}])
def test_a_busy_gpu_among_several_is_named(inference):
    cards = gpus(4)
    found = placed([cards[0], replace(cards[1], free_bytes=GIB), *cards[2:]], inference=inference)
    assert "GPU 1 has 1.0 GiB free" in found.shortage


def test_replicas_are_as_narrow_as_fits_unless_the_config_says_otherwise():
    def split(*arguments, **settings):
        found = placed(*arguments, **settings)
        return found.ranks, found.replicas, found.tensor_parallel

    assert split(gpus(8)) == (4, 4, 1)
    assert split(gpus(8, 80), LARGE) == (4, 2, 2)
    assert split(gpus(8), inference={"tensor_parallel": 2, "replicas": 3}) == (2, 3, 2)
    with pytest.raises(InputError, match="Choose from: 1, 2"):
        placed(gpus(8), replace(QWEN, heads=40, key_value_heads=10), inference={"tensor_parallel": 4})
    with pytest.raises(InputError, match="replicas = 9"):
        placed(gpus(8), inference={"replicas": 9})


def test_a_split_that_cannot_be_made_is_refused_by_the_keys_that_ask_for_it():
    with pytest.raises(InputError, match=r"^trainer\.ranks = 6, trainer\.copies = 2: there is no such split of 4 GPUs"):
        placed(gpus(4), trainer={"ranks": 6, "copies": 2})


def shape(folder, hidden, layers, heads, shared, inner, **more):
    """As the published config.json has it."""
    stored = {"hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": heads, "head_dim": 128}
    stored |= {"num_key_value_heads": shared, "intermediate_size": inner, "vocab_size": 151936, "model_type": "qwen3"}
    (folder / "config.json").write_text(json.dumps(stored | more))
    return describe_model(str(folder), 4096)


MOE = {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "tie_word_embeddings": False}
SHAPES = {
    1.54: ([1536, 28, 12, 2, 8960], {}),
    4.02: ([2560, 36, 32, 8, 9728], {}),
    30.5: ([2048, 48, 32, 4, 6144], MOE | {"moe_intermediate_size": 768}),
    235: ([4096, 94, 64, 4, 12288], MOE | {"moe_intermediate_size": 1536}),
}


@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("billions", SHAPES)
def test_every_machine_gets_a_layout_that_fits_or_the_number_of_gpus_that_would(billions, lora, tmp_path):
    model = shape(tmp_path, *SHAPES[billions][0], **SHAPES[billions][1])
    assert model.parameters == pytest.approx(billions * 1e9, rel=0.01)
    least = model.parameters * (2 + (2 if lora else 16))  # a copy to sample from, and one to train
    for size in (24, 80):
        found = {
            count: placed(
                [replace(gpu, free_bytes=gpu.total_bytes) for gpu in gpus(count, size)], model, lora={"enabled": lora}
            )
            for count in range(1, 9)
        }
        for count, each in found.items():
            if not each.shortage:
                assert count * size * GIB > (least / 2 if each.sizes.takes_turns else least)
                # Apart from any activations: 2 bytes a weight, or 16 with its gradient and moments.
                assert model.parameters * (2 if lora else 16) < each.ranks * size * GIB
                assert model.parameters * 2 < each.tensor_parallel * size * GIB
            elif needed := each.gpus_needed:
                assert f"needs at least {needed} GPUs" in each.shortage
                assert least / (2 if lora and needed == 1 else 1) < needed * size * GIB < 3 * least + 2 * size * GIB
                assert needed == min((count for count in found if not found[count].shortage), default=needed) > count
            else:
                assert (billions, size, "No number of GPUs" in each.shortage) == (235, 24, True)


def test_a_t4_runs_vllm_in_fp16_unless_the_model_overflows_in_it():
    t4, gemma = [replace(gpus(1)[0], capability=(7, 5))], replace(SMALL, model_type="gemma2")
    assert [(each.backend, each.dtype) for each in (placed(t4, SMALL), placed(t4, gemma))] == [
        ("vllm", "float16"),
        ("embedded", "float32"),
    ]
    with pytest.raises(InputError, match="overflows in float16"):
        placed(t4, gemma, dtype="float16")
    with pytest.raises(InputError, match="only in 16 bits"):
        placed(gpus(1), SMALL, dtype="float32", inference={"backend": "vllm"})


def test_an_eval_gives_inference_the_gpus():
    found = place(Config(model="m", env=[{"id": "e"}]), Machine(gpus(2), 8, 32 * GIB), QWEN, "inference")
    assert (found.ranks, found.inference_gpus) == (0, gpus(2))


def test_short_rollouts_fit_where_the_usual_micro_batch_would_not():
    model = ModelInfo(Path(), 4_020_000_000, 36, 2560, 32, False, 8, 128, intermediate_size=9728, vocabulary=151936)
    found = placed(gpus(1, size=25), model, max_seq_len=1024)
    assert (found.shortage, found.sizes.micro_batch_tokens < 4096) == ("", True)
