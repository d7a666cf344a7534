"""Gradients with images, against plain transformers + PEFT, which is given each turn with its own pixels."""

import pytest
import torch

from rl_checks import reference
from rl_checks.training import gradient, start_policy
from rl_core.config import Lora
from rl_core.images.store import ImageStore
from rl_torch import vision as tower
from support import vision
from support.image_batch import batch_with_images, expected_gradient


@pytest.mark.parametrize("kind", vision.KINDS)
def test_the_gradient_is_right_where_two_images_share_a_prompt(kind, one_rank, seeing, tmp_path, monkeypatch):
    model_dir, adapter = seeing(kind)
    batch = batch_with_images(model_dir, ImageStore(tmp_path))
    expected = expected_gradient(model_dir, adapter, batch, tmp_path)
    decoded, decode = [], tower.decode
    monkeypatch.setattr(tower, "decode", lambda data: decoded.append(data) or decode(data))

    policy = start_policy(model_dir, adapter, recompute=1, setup=vision.SEEING, images=tmp_path)
    assert policy.layout == ("padded" if kind == "qwen3_5" else "tree")
    for budget in (1, 10_000):
        assert reference.relative_error(gradient(policy, batch, budget)[0], expected) < 1e-4
    assert len(decoded) == 3  # the tower has seen each image once


@pytest.mark.parametrize("kind", ["idefics3", "qwen2_5_vl"])
def test_a_full_fine_tune_trains_the_text_model_and_not_the_tower(kind, one_rank, seeing, tmp_path):
    model_dir, _ = seeing(kind)
    batch = batch_with_images(model_dir, ImageStore(tmp_path))
    policy = start_policy(model_dir, lora=Lora(enabled=False), setup=vision.SEEING, images=tmp_path)
    found, _ = gradient(policy, batch, 10_000)
    expected = expected_gradient(model_dir, None, batch, tmp_path)
    of_text = {name: value for name, value in expected.items() if not any(map(name.count, ("vis", "connector")))}
    assert reference.relative_error(found, of_text) < 1e-4
    assert all(torch.isfinite(value).all() for value in found.values())
