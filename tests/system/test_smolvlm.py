"""The real SmolVLM-256M, against plain transformers + PEFT and against real vLLM."""

from rl.models.hub import fetch_folder
from rl_checks import reference
from rl_checks.training import gradient, start_policy
from rl_core.images.store import ImageStore
from rl_core.model.setup import ModelSetup
from support import vision
from support.image_batch import batch_with_images, expected_gradient
from support.runs import assert_vllm_sampled, rl, rows, write_config

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False}


def test_the_gradient_is_right_where_two_images_share_a_prompt(one_rank, tmp_path):
    model_dir, setup = fetch_folder(MODEL), ModelSetup(image_settings=ONE_TILE)
    adapter = vision.random_adapter(model_dir, tmp_path / "adapter")
    batch = batch_with_images(model_dir, ImageStore(tmp_path), setup)
    expected = expected_gradient(model_dir, adapter, batch, tmp_path, **ONE_TILE)

    policy = start_policy(model_dir, adapter, setup=setup, images=tmp_path)
    assert policy.layout == "tree"
    assert reference.relative_error(gradient(policy, batch, 10_000)[0], expected) < 1e-4


def test_vllm_agrees_with_the_trainer_on_images_of_several_tiles(fresh_processes, on_vllm, tmp_path):
    images = {"processor": {"size": {"longest_edge": 1024}}}
    settings = {"env": [{"id": "name-colours"}], "max_steps": 2, "batch_size": 8, "max_seq_len": 512}
    rl(*write_config(tmp_path, MODEL, inference=on_vllm, images=images, learning_rate=3e-4, **settings))
    assert_vllm_sampled(tmp_path / "run")
    print(steps := [(row["mismatch_kl"], row["grad_norm"]) for row in rows(tmp_path / "run/metrics.jsonl")])
    assert all(mismatch < 1e-4 and gradient_norm > 0 for mismatch, gradient_norm in steps)
