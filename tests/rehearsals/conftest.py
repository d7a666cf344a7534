import pytest

from rl_checks import models, shapes
from support.runs import ROOT


@pytest.fixture(scope="session")
def case(tmp_path_factory):
    """case("gsm8k", "Qwen2.5-1.5B", 1, 24, *flags) is that config, with a model of that shape, on such GPUs."""

    def case(config, shape, gpus, gib, *flags, layers=None, **more):
        folder = tmp_path_factory.mktemp("shape")
        shapes.write_config(shape, folder, **{"num_hidden_layers": layers} if layers else {})
        models.tokenizer().save_pretrained(folder)
        arguments = ["@", ROOT / f"configs/{config}.toml", "--model", folder, *flags]
        return {"arguments": list(map(str, arguments)), "gpus": gpus, "gib": gib} | more

    return case
