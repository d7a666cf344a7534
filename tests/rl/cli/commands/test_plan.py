import json
import re
import shutil

import pytest

from rl.models.model_info import describe_model
from rl_checks import reference
from rl_core.errors import InputError
from support.runs import rl, write_config


@pytest.fixture
def config(tmp_path, tiny):
    """Of a model that has no weights, so that none can be loaded."""
    (tmp_path / "model").mkdir()
    shutil.copy(tiny() / "config.json", tmp_path / "model")
    return write_config(tmp_path, tmp_path / "model")


def test_a_plan_for_this_machine_names_the_memory_and_starts_nothing(config, tmp_path):
    said = rl("plan", *config).stdout
    assert all(
        words in said for words in ("embedded on", "micro-batches of 512 tokens", "GiB", "an estimate", "It fits.")
    )
    assert "extra rollouts" not in said
    assert not (tmp_path / "run").exists()


def test_a_plan_says_how_long_a_step_takes_with_extra_rollouts(config):
    said = rl("plan", *config, "--rollouts-per-example", 4, "--extra-rollouts", 8).stdout
    usual, most = re.search(r"roughly (\S+) s, or (\S+) s if every group gets extra rollouts", said).groups()
    assert float(most) / float(usual) == pytest.approx(12 / 4, rel=0.1)  # each has two digits


def test_a_plan_for_another_machine(config):
    plan = json.loads(rl("plan", *config, "--gpus", 4, "--gpu-memory", 80, "--json").stdout)
    assert (plan["inference"]["gpus"], plan["trainer"]["gpus"], plan["fits"]) == ([0, 1], [2, 3], True)
    assert "It does not fit. No number of GPUs of 2 GiB" in rl("plan", *config, "--gpus", 1, "--gpu-memory", 2).stdout


@pytest.mark.parametrize("flags", [["--gpus", 2], ["--gpus", -1], ["--gpu-memory", "nan"], ["--gpu-memory", "80GB"]])
def test_an_unclear_machine_is_refused(config, flags):
    assert "--gpu-memory" in rl("plan", *config, *flags, status=2).stderr


@pytest.mark.parametrize("kind", ["llama", "qwen3", "olmo3", "qwen3_moe", "glm4_moe"])
def test_parameters_are_counted_from_the_config(tiny, kind):
    counted = reference.load(tiny(kind)).num_parameters()
    assert describe_model(str(tiny(kind)), 128).parameters == pytest.approx(counted, rel=0.01)


def test_longrope_is_refused_beyond_its_original_length(tmp_path):
    stored = {"model_type": "phi3", "rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 4096}
    (tmp_path / "config.json").write_text(json.dumps(stored))
    describe_model(str(tmp_path), 4096)
    with pytest.raises(InputError, match="Set max_seq_len = 4096"):
        describe_model(str(tmp_path), 4097)
