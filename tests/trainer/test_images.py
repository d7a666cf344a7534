"""Gradients with images, against plain transformers + PEFT, which is given each turn with its own pixels."""

import pytest
import torch

from orchestrator.chat.template import ChatTemplate
from orchestrator.worker.protocol import TurnRequest
from rl_checks import reference
from rl_checks.training import gradient, start_policy
from rl_core.config import Lora
from rl_core.images.store import PREFIX, ImageStore, image_part
from rl_core.messages import Batch, Group, Rollout, Turn
from rl_torch import vision as tower
from support import vision


def batch_with_images(model_dir, store):
    """Two images of one size share a question, and so their ids. One rollout is shown two more in a later turn."""
    chat = ChatTemplate(str(model_dir), False, vision.SEEING, store)

    def user(*files):
        parts = [image_part(PREFIX + store.add(file)) for file in files]
        return {"role": "user", "content": [{"type": "text", "text": "See"}, *parts, {"type": "text", "text": "What?"}]}

    def turn(messages, reply):
        prompt = chat.prompt_ids(TurnRequest(0, 0, 0, messages), [], None)
        return Turn(prompt, chat.text_ids(reply), [-5.0] * len(reply), "stop", 0)

    first, second, tall = vision.picture(1), vision.picture(2), vision.picture(3, (16, 48))
    groups = []
    for files in ([first], [second], []):
        messages = [user(*files)]
        rollouts = [Rollout([turn(messages, text)], 0, advantage=sign) for text, sign in (("cat", 1), ("cow", -0.5))]
        groups.append(Group("e", 0, rollouts))
    later = [user(first), {"role": "assistant", "content": "cat"}, user(tall, first)]
    groups[0].rollouts[0].turns.append(turn(later, "dog"))
    return Batch(1, groups)


def expected_gradient(model_dir, adapter, batch, images_dir):
    def score(model, turns):
        return [vision.logprobs(model, vision.processor_of(model_dir), turn, images_dir) for turn in turns]

    return reference.grpo_gradient(vision.load(model_dir, adapter), batch, score)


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
