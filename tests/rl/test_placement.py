import json
from dataclasses import replace
from pathlib import Path

import pytest

from rl.devices import Gpu, Machine, find_machine, visible
from rl.models import Model, describe_model
from rl.placement import GIB, place
from rl_core.config import Config
from rl_core.config.load import load_config
from rl_core.errors import InputError

QWEN = Model(Path(), 1_540_000_000, 28, 1536, 12, False, 2, 128, intermediate_size=8960, vocabulary=151936)
SMALL = Model(Path(), 135_000_000, 30, 576, 9, False, 3, 64, intermediate_size=1536, vocabulary=49152)
LARGE = Model(Path(), 32_000_000_000, 64, 5120, 64, False, 8, 128, intermediate_size=25600, vocabulary=151936)


def gpus(count, size=24):
    return [Gpu(index, f"GPU-{index}a-ffff", "card", size * GIB, size * GIB - 2**29) for index in range(count)]


def placed(cards, model=QWEN, cores=16, **settings):
    return place(Config(model="m", env=[{"id": "e"}], **settings), Machine(cards, cores, 32 * GIB), model)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [(None, [0, 1, 2]), ("", []), ("2, 0", [2, 0]), ("GPU-1a-ffff,GPU-2", [1, 2]), ("1,-1,0", [1])],
)
def test_cuda_visible_devices_takes_indices_and_uuids(setting, expected):
    assert [gpu.index for gpu in visible(gpus(3), setting)] == expected


@pytest.mark.parametrize("setting", ["3", "0,0", "GPU-", "MIG-1"])
def test_a_wrong_cuda_visible_devices_is_refused(setting):
    with pytest.raises(InputError, match="CUDA_VISIBLE_DEVICES"):
        visible(gpus(3), setting)


def test_gpus_are_read_from_nvidia_smi(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(
        "#!/bin/sh\necho '0, GPU-a, One, 2048, 1024, 7.5, 550.1'\necho '1, GPU-b, Two, 8, 4, 10.0, 550.1'\n"
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a")
    assert find_machine().gpus == [Gpu(0, "GPU-a", "One", 2 * GIB, GIB, has_bf16=False)]
    assert "the NVIDIA driver is 550.1" in find_machine().trouble
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'version mismatch'; exit 18")
    assert "version mismatch" in find_machine().trouble


def test_the_gsm8k_config_shares_one_24_gb_gpu():
    config = load_config(["@", str(Path(__file__).parents[2] / "configs/gsm8k.toml")]).config
    found = place(config, Machine(gpus(1), 8, 32 * GIB), QWEN)
    assert (found.backend, found.dtype, found.shares_a_gpu) == ("vllm", "bfloat16", True)
    assert 8 * GIB < found.inference_bytes < 14 * GIB
    assert not found.shortage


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
    for each in (each for each in found if not each.shortage):
        assert max(sum(parts.values()) for parts in each.needs.values()) < each.trainer_gpus[0].free_bytes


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
                assert count * size * GIB > least
                assert max(sum(parts.values()) for parts in each.needs.values()) <= size * GIB
            elif needed := each.gpus_needed:
                assert f"needs at least {needed} GPUs" in each.shortage
                assert least < needed * size * GIB < 3 * least + 2 * size * GIB
                assert needed == min((count for count in found if not found[count].shortage), default=needed) > count
            else:
                assert (billions, size, "No number of GPUs" in each.shortage) == (235, 24, True)


def test_vllm_is_not_used_on_a_gpu_without_bf16():
    old = placed([replace(gpus(1)[0], has_bf16=False)], SMALL)
    assert (old.backend, old.dtype) == ("embedded", "float32")
    with pytest.raises(InputError, match="only in 16 bits"):
        placed(gpus(1), SMALL, dtype="float32", inference={"backend": "vllm"})


def test_an_eval_gives_inference_the_gpus():
    found = place(Config(model="m", env=[{"id": "e"}]), Machine(gpus(2), 8, 32 * GIB), QWEN, "inference")
    assert (found.ranks, found.inference_gpus) == (0, gpus(2))


def test_short_rollouts_fit_where_the_usual_micro_batch_would_not():
    model = Model(Path(), 4_020_000_000, 36, 2560, 32, False, 8, 128, intermediate_size=9728, vocabulary=151936)
    found = placed(gpus(1, size=25), model, max_seq_len=1024)
    assert (found.shortage, found.sizes.micro_batch_tokens < 4096) == ("", True)
