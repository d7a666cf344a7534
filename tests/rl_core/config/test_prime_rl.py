"""A file of prime-rl's means here what it means there, or is refused for a named key."""

from pathlib import Path

import pytest

from rl_core.config.load import load_config
from rl_core.errors import InputError

RL = """
[model]
name = "m"
[orchestrator]
group_size = 4
{orchestrator}
[[orchestrator.train.source]]
env.taskset.id = "riddles"
env.agent.harness.id = "null"
{source}
"""


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(more="", *flags, orchestrator="", source=""):
    Path("a.toml").write_text(RL.format(orchestrator=orchestrator, source=source) + more)
    return load_config(["@", "a.toml", *flags])


def test_what_a_file_leaves_out_is_as_in_prime_rl():
    config = load().config
    assert (config.model, config.batch_size, config.rollouts_per_example, config.extra_rollouts) == ("m", 128, 4, 0)
    assert (config.learning_rate, config.optimizer.weight_decay, config.optimizer.betas) == (1e-6, 0.01, [0.9, 0.999])
    assert (config.max_seq_len, config.sampling.max_tokens, config.lora.enabled) == (2048, 2047, False)
    assert (config.loss.name, config.advantage.name, config.env[0].id, config.env[0].args) == (
        "ipo",
        None,
        "riddles",
        {},
    )


def test_an_empty_table_turns_its_feature_on():
    config = load("[trainer.model.lora]\n[monitors.wandb]\n[ckpt]\n[inference]\n[orchestrator.eval]").config
    assert (config.lora.enabled, config.lora.r, config.lora.alpha, config.wandb.project) == (True, 16, 32, "tercet")
    assert (config.eval.interval, config.eval.num_examples, config.eval_sampling.temperature) == (100, -1, 1)


def test_machinery_gets_one_notice():
    loaded = load("[trainer.model]\nattn = 'x'\nep = 8\n[inference.vllm]\ntensor_parallel_size = 8")
    (notice,) = loaded.notices
    assert "ignored: trainer.model.attn, trainer.model.ep, inference.vllm.tensor_parallel_size." in notice


def test_a_second_file_and_flags_win_and_defaults_override_neither():
    Path("b.toml").write_text("[trainer.model.lora]\nalpha = 8")
    config = load("[trainer.optim]\nlr = 1e-4", "@", "b.toml", "--max-seq-len", "256", "--model", "other").config
    assert (config.learning_rate, config.lora.alpha, config.lora.r) == (1e-4, 8, 16)
    assert (config.sampling.max_tokens, config.model) == (255, "other")


def test_losses_and_algorithms():
    config = load("[trainer.loss]\ndppo_mask_low = 0.1\ndppo_mask_high = 0.1\nkl_tau = 0.5\nadv_tau = 1.0").config
    assert (config.loss.name, config.advantage.name) == ("dppo", "mean")
    assert config.loss.args == {"max_move": 0.1, "penalty": 0.5}
    config = load("[orchestrator.train.algo]\ntype = 'opd'\nteacher = { name = 't', base_url = 'http://t/v1' }").config
    assert (config.loss.name, config.teacher.model, config.teacher.client.base_url) == ("opd", "t", "http://t/v1")
    assert load("[orchestrator.algo]\ntype = 'max_rl'").config.advantage.name == "max_rl"


def test_a_source_keeps_its_settings_and_its_filter():
    Path("prompt.txt").write_text("Be brief.\n")
    source = "ratio = 3\nenv.taskset.level = 2\nenv.taskset.system_prompt = 'prompt.txt'\nenv.agent.max_turns = 5\n"
    config = load(source=source + "curriculum.gates.zero_advantage.type = 'advantage_range'").config
    (env,) = config.env
    assert (env.weight, env.system_prompt, env.args) == (
        3,
        "Be brief.",
        {"level": 2, "env": {"agent": {"max_turns": 5}}},
    )
    assert config.buffer.max_refills > 0


def test_machines_and_slurm():
    config = load("[deployment]\ntype = 'multi_node'\nnum_train_nodes = 2\nnum_infer_nodes = 3\n[slurm]").config
    assert (config.machines, config.slurm.gpus) == ((2, 3), 8)


def test_sft():
    Path("s.toml").write_text(
        "[model]\nname = 'm'\n[data]\nname = 'a/b'\nseq_len = 512\nsplits = ['dev']\n[optim]\nlr = 2e-5"
    )
    config = load_config(["@", "s.toml"]).config
    assert (config.is_sft, config.sft.data, config.sft.split, config.sft.validation_examples) == (True, "a/b", "dev", 0)
    assert (config.max_seq_len, config.batch_size, config.learning_rate, config.lora.enabled) == (512, 128, 2e-5, False)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("[trainer.optim]\ntype = 'muon'", "trainer.optim.type"),
        ("[trainer.scheduler]\ntype = 'cosine'", "trainer.scheduler.type = cosine"),
        ("[trainer.loss]\ndppo_mask_low = 0.1", "dppo_mask_low"),
        ("[trainer.loss]\ntype = 'custom'", "trainer.loss.type"),
        ("[orchestrator.algo]\ntype = 'rae'", "algo.type = rae"),
        ("[orchestrator.algo.length_penalty]", "length_penalty"),
        ("[inference.vllm]\nquantization = 'fp8'", "inference.vllm.quantization"),
        ("[wandb]\noffline = true", "wandb.offline"),
        ("[ckpt]\nresume_step = -1", "--resume"),
        ("sampling.temperature = 0.5", "source.0.sampling.temperature"),
    ],
)
def test_what_would_change_training_is_refused_by_name(text, named):
    with pytest.raises(InputError, match=f"^a.toml: .*{named}"):
        load(text)


def test_a_group_of_one_is_refused_in_its_own_words():
    Path("a.toml").write_text(RL.format(orchestrator="", source="").replace("group_size = 4", ""))
    with pytest.raises(InputError, match="group_size is missing"):
        load_config(["@", "a.toml"])


def test_one_of_our_files_with_one_of_their_keys_is_still_ours():
    Path("a.toml").write_text("model = 'm'\nseq_len = 512\n[[env]]\nid = 'e'")
    Path("ours.toml").write_text("model = 'm'\n[[env]]\nid = 'e'")
    Path("slip.toml").write_text("seq_len = 512")
    for files in (["@", "a.toml"], ["@", "ours.toml", "@", "slip.toml"]):
        with pytest.raises(InputError, match='Did you mean "max_seq_len"'):
            load_config(files)
