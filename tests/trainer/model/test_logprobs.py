import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rl_checks import reference
from rl_core.config import Sampling
from trainer.model import logprobs
from trainer.model.logprobs import LogitTransform, chunked_logprobs, token_logprobs

SETTINGS = [{}, {"top_p": 0.7}, {"top_p": 0.99}, {"top_k": 5}, {"top_k": 20, "top_p": 0.6}, {"top_k": 5000}]


def test_top_p_renormalises_over_the_kept_tokens():
    logits = torch.tensor([[0.5, 0.3, 0.15, 0.05]]).log()
    found, entropy = token_logprobs(logits, torch.tensor([1]), Sampling(top_p=0.7))
    assert found.item() == pytest.approx(math.log(0.3 / 0.8))
    assert entropy.item() == pytest.approx(1.14212, abs=1e-5)


@pytest.mark.parametrize("settings", [{"top_p": 0.7}, {"top_k": 2}])
def test_a_sampled_token_outside_the_trainers_set_is_kept(settings):
    logits = torch.tensor([[0.5, 0.3, 0.15, 0.05]]).log().requires_grad_()
    found, _ = token_logprobs(logits, torch.tensor([3]), Sampling(**settings))
    found.backward()
    assert found.item() == pytest.approx(math.log(0.05 / 0.85))
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_chunked_head_matches_transformers_warpers_in_value_and_gradient(monkeypatch, settings):
    monkeypatch.setitem(logprobs.CHUNK_LOGITS, "cpu", 7000)
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(16, 1000).requires_grad_(False), (3 * torch.randn(30, 16)).requires_grad_()
    plain = reference.distribution(head(hidden), temperature=0.7, **settings)
    tokens, weights = plain.exp().multinomial(1), torch.randn(30)
    expected = plain.gather(1, tokens)[:, 0]
    found, _ = chunked_logprobs(hidden, head, LogitTransform(), tokens[:, 0], Sampling(temperature=0.7, **settings))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each @ weights, hidden)[0] for each in (found, expected)))


def test_no_tensor_holds_all_the_logits(monkeypatch):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    monkeypatch.setitem(logprobs.CHUNK_LOGITS, "cpu", 10_000)
    head, hidden = torch.nn.Linear(8, 1000).requires_grad_(False), torch.randn(200, 8, requires_grad=True)
    with Largest() as largest:
        found, _ = chunked_logprobs(hidden, head, LogitTransform(), torch.arange(200), Sampling(top_p=0.9))
        found.sum().backward()
    assert largest.size == 10_000
