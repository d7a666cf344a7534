"""A batch with images, and its gradient in plain transformers + PEFT, which is given each turn with its own pixels."""

from transformers import AutoProcessor

from orchestrator.chat.template import ChatTemplate
from orchestrator.worker.protocol import TurnRequest
from rl_checks import reference
from rl_core.images.store import PREFIX, image_part
from rl_core.messages import Batch, Group, Rollout, Turn
from support import vision


def batch_with_images(model_dir, store, setup=vision.SEEING):
    """Two images of one size share a question, and so their ids. One rollout is shown two more in a later turn."""
    chat = ChatTemplate(str(model_dir), False, setup, store)

    def user(*files):
        parts = [image_part(PREFIX + store.add(file)) for file in files]
        return {"role": "user", "content": [{"type": "text", "text": "See"}, *parts, {"type": "text", "text": "What?"}]}

    def turn(messages, reply):
        prompt = chat.prompt_ids(TurnRequest(0, 0, 0, messages), [], None)
        return Turn(prompt, ids := chat.text_ids(reply), [-5.0] * len(ids), "stop", 0)

    first, second, tall = vision.picture(1), vision.picture(2), vision.picture(3, (16, 48))
    groups = []
    for files in ([first], [second], []):
        messages = [user(*files)]
        rollouts = [Rollout([turn(messages, text)], 0, advantage=sign) for text, sign in (("cat", 1), ("cow", -0.5))]
        groups.append(Group("e", 0, rollouts))
    later = [user(first), {"role": "assistant", "content": "cat"}, user(tall, first)]
    groups[0].rollouts[0].turns.append(turn(later, "dog"))
    return Batch(1, groups)


def expected_gradient(model_dir, adapter, batch, images_dir, **image_settings):
    processor = AutoProcessor.from_pretrained(model_dir, **image_settings)

    def score(model, turns):
        return [vision.logprobs(model, processor, turn, images_dir) for turn in turns]

    return reference.grpo_gradient(vision.load(model_dir, adapter), batch, score)
