import pytest

from rl_core.messages import Batch, Group, Rollout, TrainBatch, Turn
from rl_core.network.transport import encode

TOKEN = 50_000  # msgpack spends 3 bytes on it, and 9 on a logprob


def conversation(turns, dropped=0):
    """Each turn adds 100 tokens of prompt and samples 400, of which the next prompt drops the first `dropped`."""
    made, history = [], []
    for _ in range(turns):
        prompt, sampled = history + [TOKEN] * 100, list(range(TOKEN + 1, TOKEN + 401))
        made.append(Turn(prompt, sampled, [-0.5] * 400, "stop", 0))
        history = prompt + sampled[dropped:]
    text = [{"role": "user", "content": "chat text " * 1000}]
    rollout = Rollout(made, reward=1, prompt=text, completion=text, error="chat text")
    return encode(TrainBatch.of(Batch(1, [Group("task", 0, [rollout], answer="chat text")])))


@pytest.mark.parametrize("turns", [1, 20, 80])
def test_a_rollout_sends_each_token_once_and_no_text(turns):
    message = conversation(turns)
    assert len(message) == pytest.approx(turns * (500 * 3 + 400 * 9), rel=0.03)
    assert b"chat text" not in message


def test_a_template_that_drops_old_thinking_still_grows_with_the_turns_and_not_their_square():
    assert len(conversation(80, dropped=300)) < 4.05 * len(conversation(20, dropped=300))
