from types import SimpleNamespace

import pytest
from transformers import AutoConfig

from rl_core.model.families import allows_prefix_tree, logit_scale
from rl_torch.layers import text_config_of


@pytest.mark.parametrize(
    ("model_type", "allowed"),
    [("llama", True), ("olmo3", True), ("gemma2", False), ("qwen3_5", False), ("falcon_h1", False), ("bamba", False)],
)
def test_only_a_model_with_nothing_but_plain_attention_may_take_a_prefix_tree(model_type, allowed):
    model = SimpleNamespace(config=AutoConfig.for_model(model_type))
    assert allows_prefix_tree(text_config_of(model)) == allowed


def test_a_logit_scale_that_the_config_computes_is_found():
    config = AutoConfig.for_model("minicpm3", hidden_size=2560, dim_model_base=256)
    assert logit_scale(text_config_of(SimpleNamespace(config=config))) == pytest.approx(0.1)
