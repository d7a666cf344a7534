import pytest
import torch

from rl_torch import precision


@pytest.mark.parametrize("dtype", precision.SIXTEEN_BITS)
def test_products_in_fp32_give_the_values_and_gradients_of_torchs_own(dtype, monkeypatch):
    monkeypatch.setattr(precision, "_is_native", lambda dtype: False)

    def results():
        torch.manual_seed(0)
        left, right, bias = (torch.randn(40, 40).to(dtype).requires_grad_() for _ in range(3))
        products = [left @ right, bias.addmm(left, right, alpha=2), bias.clone().addmm_(left, right, alpha=2)]
        products.append((left[None] @ right[None])[0])
        gradients = [torch.autograd.grad(each, left, bias.detach())[0] for each in products]
        return torch.stack(products + gradients)

    with precision.fast_cpu_products("cpu", dtype):
        found = results()
    assert found.dtype == dtype
    assert (found == results()).float().mean() > 0.99
    torch.testing.assert_close(found, results())
