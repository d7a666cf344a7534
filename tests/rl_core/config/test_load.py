import tomllib
from pathlib import Path

import pytest

from rl_core.config import Config
from rl_core.config.load import load_config, read_env_files
from rl_core.errors import InputError

BASE = 'model = "m"\n{}\n[[env]]\nid = "e"\nargs = {{ size = 1 }}\n'


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(text="", *flags):
    Path("a.toml").write_text(BASE.format(text))
    return load_config(["@", "a.toml", *flags])


def test_later_files_win_then_variables_then_flags(monkeypatch):
    Path("b.toml").write_text("max_steps = 2\nseed = 2\nmax_staleness = 2\n[sampling]\ntop_p = 0.5")
    monkeypatch.setenv("RL_SEED", "3")
    monkeypatch.setenv("RL_MAX_STALENESS", "3")
    monkeypatch.setenv("RL_SAMPLING__TOP_K", "7")
    text = "batch_size = 8\nmax_steps = 1\nseed = 1\n[sampling]\nmax_tokens = 9"
    config = load(text, "--max-staleness", "4", "@", "b.toml").config
    assert (config.batch_size, config.max_steps, config.seed, config.max_staleness) == (8, 2, 3, 4)
    assert (config.sampling.max_tokens, config.sampling.top_p, config.sampling.top_k) == (9, 0.5, 7)


def test_flags_reach_lists_and_free_tables_and_keep_their_types():
    flags = "--env.0.args.data_dir 2026-01-01 --env.0.args.deep.on --env.1.id other --name 2024 --learning-rate 1e-4"
    config = load("", *flags.split(), "--sampling.max-tokens=64", "--sampling.stop", '["a", "b"]', "--wandb").config
    assert config.env[0].args == {"size": 1, "data_dir": "2026-01-01", "deep": {"on": True}}
    assert (config.env[1].id, config.name, config.learning_rate) == ("other", "2024", 1e-4)
    assert (config.sampling.max_tokens, config.sampling.stop, config.wandb.project) == (64, ["a", "b"], "tercet")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learing_rate = 1", 'a.toml: unknown key "learing_rate". Did you mean "learning_rate"?'),
        ("temperature = 1", 'a.toml: unknown key "temperature". Did you mean "sampling.temperature"?'),
        ("[lora]\nmax_steps = 1", "belongs at the top of the file"),
        ('max_steps = "3"', 'a.toml: max_steps = "3": it must be a whole number, without quotes.'),
        ("learning_rate = nan", "a.toml: learning_rate = NaN"),
        (
            "batch_size = 20\nrollouts_per_example = 8",
            "a.toml: batch_size = 20 is not whole groups of rollouts_per_example = 8. Set batch_size",
        ),
        ("rollouts_per_example = 1", "a.toml: rollouts_per_example = 1: a rollout learns by comparison"),
        ("[sampling]\ntemperature = 0", "a.toml: sampling.temperature = 0: a group's rollouts must differ"),
        ("[sampling]\ntop_k = 1", "Use 2 or more"),
        ('[[env]]\nid = "e"', 'two [[env]] entries are called "e"'),
        ('[inference]\nurl = "http://x"\npython = "p"', "inference.url starts no server"),
        ("max_steps = ", "a.toml: not valid TOML"),
        ('env_file = "gone.env"', 'a.toml: env_file "gone.env" is neither'),
        ('[teacher]\nmodel = "t"', "a.toml: the default loss has no use for [teacher]"),
        ('loss = "opd"', 'a.toml: loss "opd" needs a teacher'),
        ('loss = "sft"\n[teacher.sampling]\nreasoning_effort = "low"', '"teacher.sampling.reasoning_effort" would'),
        ('loss = "opsd"\nrollouts_per_example = 1\n[advantage]\nname = "grpo"', "learns by comparison"),
        ('loss = "opsd"\n[sampling]\ntop_p = 0.9', "compares whole distributions at temperature 1"),
        ('[[env]]\nid = "f"\nloss = { args = { cap = 1 } }', "so it needs a name too"),
        ('[optimizer]\nname = "sgd"', "State learning_rate"),
        ("max_async_level = 1\nmax_staleness = 2", '"max_async_level" means "max_staleness"'),
        pytest.param("#" * 1_000_001, "longer than the limit", id="huge"),
    ],
)
def test_a_bad_file_is_refused_with_the_file_the_key_and_the_cure(text, message):
    with pytest.raises(InputError) as caught:
        load(text)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-steps many", '--max-steps: max_steps = "many"'),
        ("--rollouts-per-example 5", "a.toml and --rollouts-per-example: batch_size = 16"),
        ("--env.3.id x", "there is no env.3"),
        ("--env gsm8k", "--env.0.id NAME"),
        ("--model", "--model needs a value"),
        ("b.toml", "Write: rl @ b.toml"),
        ("@ b.toml", "b.toml: No such file"),
    ],
)
def test_a_bad_flag_is_refused_by_name(flags, message):
    with pytest.raises(InputError) as caught:
        load("batch_size = 16", *flags.split())
    assert message in str(caught.value)


def test_a_file_from_windows_reads_like_a_clean_one():
    clean = load("seed = 5").config
    Path("a.toml").write_bytes(b"\xef\xbb\xbf" + BASE.format("seed = 5").replace("\n", "\r\n").encode())
    assert load_config(["@a.toml"]).config == clean


def test_the_printed_config_loads_to_the_same():
    config = load('[sampling]\nstop = "\\n\\"é"\n[wandb]').config
    assert Config.model_validate(tomllib.loads(config.to_toml())) == config


def test_a_feature_that_is_not_built_is_never_ignored_silently():
    assert load("[lora]\nenabled = false").config.learning_rate == 1e-6
    assert "[buffer] has no effect" in load("[buffer]\neasy_fraction = 0.5").notices[0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", ("auto", 32, 4)),
        ("rollouts_per_example = 64", ("auto", 512, 64)),
        ("learning_rate = 0\nbatch_size = 8", (0, 8, 4)),
        ('loss = "dapo"', ("auto", 32, 4)),
        ("[lora]\nenabled = false", (1e-6, 128, 8)),
        ('learning_rate = "auto"\n[lora]\nenabled = false', (1e-6, 128, 8)),
        ("max_async_level = 1", (1e-5, 128, 8)),
        ("[val]\ninterval = 4", (1e-5, 128, 8)),
        ('max_async_level = 1\nlearning_rate = "auto"\nbatch_size = 16', ("auto", 16, 8)),
    ],
)
def test_only_tercets_own_lora_runs_get_small_batches_and_a_rate_that_sets_itself(text, expected):
    config = load(text).config
    assert (config.learning_rate, config.batch_size, config.rollouts_per_example) == expected
    is_auto = config.learning_rate == "auto"
    assert config.optimizer.betas[0] == (0.5 if is_auto else 0.9)
    if "max_async_level" not in text:
        assert config.max_staleness == (1 if is_auto else 2)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", (8, "max_rl")),
        ("learning_rate = 1e-4\nbatch_size = 64\n[loss]\nkl_weight = 0.01", (8, "max_rl")),
        ("extra_rollouts = 0", (0, "max_rl")),
        ("rollouts_per_example = 4", (0, None)),
        ("rollouts_per_example = 4\nextra_rollouts = 2", (2, None)),
        ('loss = "grpo"', (0, None)),
        ('[advantage]\nname = "mean"', (0, "mean")),
        ("[lora]\nenabled = false", (0, None)),
        ("max_async_level = 1", (0, None)),
    ],
)
def test_a_stated_group_size_loss_or_advantage_gets_plain_groups(text, expected):
    config = load(text).config
    assert (config.extra_rollouts, config.advantage.name) == expected
    stored = Config(**tomllib.loads(config.to_toml()))
    assert (stored.extra_rollouts, stored.advantage.name) == expected


def test_stated_betas_and_staleness_are_obeyed_with_a_rate_that_sets_itself():
    config = load("max_staleness = 2\n[optimizer]\nbetas = [0.9, 0.999]").config
    assert (config.learning_rate, config.max_staleness, config.optimizer.betas) == ("auto", 2, [0.9, 0.999])


def test_hosted_training_spellings_become_ours():
    loaded = load("""
        loss = "rl"
        max_async_level = 5
        lora_alpha = 7
        oversampling_factor = 2.0
        buffer = { env_ratios = [3, 1], seed = 11 }
        eval = { skip_first_step = true }
        val = { interval = 4 }
        checkpoints = { keep_cloud = 9 }
        [[env]]
        id = "owner/first"
    """)
    config = loaded.config
    assert (config.loss.name, config.max_staleness, config.lora.alpha, config.seed) == ("grpo", 5, 7, 11)
    assert [env.weight for env in config.env] == [3, 1]
    assert (config.eval.eval_base_model, config.checkpoints.keep_last) == (False, 9)
    assert [(env.id, env.interval) for env in config.eval.env][2:] == [("owner/first", 4), ("e", 4)]
    assert 'a.toml: "oversampling_factor"' in loaded.notices[0]


def test_env_file_is_found_beside_the_config_first():
    Path("configs").mkdir()
    Path("configs/a.toml").write_text(BASE.format('env_file = ["keys.env", "more.env"]'))
    Path("configs/keys.env").write_bytes(b'\xef\xbb\xbfA=beside\r\nexport B="x $y"\r\n')
    Path("keys.env").write_text("A=working")
    Path("more.env").write_text("C=3")
    assert read_env_files(load_config(["@configs/a.toml"]).config.env_file) == {"A": "beside", "B": "x $y", "C": "3"}


def test_a_bad_line_of_an_env_file_is_named_but_not_quoted():
    Path("keys.env").write_text("A=1\nsk-secret\n")
    with pytest.raises(InputError, match=r"^keys.env, line 2: write it as NAME=value.$"):
        read_env_files(["keys.env"])


def test_flags_for_vllm_may_be_typed_as_in_a_shell():
    config = load_config(
        ["--model", "m", "--env.0.id", "e", "--inference.args", "--max-num-seqs 4 --x '{a: 1}'"]
    ).config
    assert config.inference.args == ["--max-num-seqs", "4", "--x", "{a: 1}"]
