import json

import pytest

from rl_core import secrets
from rl_core.config import Config
from rl_core.config.load import load_config, with_secrets
from rl_core.errors import InputError
from rl_core.run.folder import claim


def test_a_secret_is_hidden_also_as_repr_and_json_write_it(monkeypatch):
    value = 'hunter2\\x"é'
    monkeypatch.setenv("DB_PASSWORD", value)
    monkeypatch.setenv(secrets.NAMES, "DB_PASSWORD")
    assert secrets.redact([value, repr(value), json.dumps(value)]) == [
        "[DB_PASSWORD]",
        "'[DB_PASSWORD]'",
        '"[DB_PASSWORD]"',
    ]


@pytest.mark.parametrize(
    ("name", "value", "is_hidden"),
    [
        ("MY_API_KEY", "sk-abc123def456", True),
        ("hfToken", "hf_AbCdEfGhIjKlMnOp", True),
        ("PGPASSWORD", "correct horse battery", True),
        ("DATABASE_URL", "postgres://me:s3cr3t-pass@db/x", True),
        ("FILE_JUDGE", "a1b2c3d4e5f6a7b8c9d0", True),
        ("FILE_APP_ENV", "production", False),
        ("FILE_MODEL", "Qwen/Qwen2.5-1.5B-Instruct", False),
        ("API_KEYS", "sk-one,sk-two", True),
        ("DJANGO_SECRET", "qzkwmxhrtplvbnd", True),
        ("PG_URL", "postgres://bob:Ab3/x9Qq77@db/x", True),
        ("DB_PWD", "s3cr3t-pass", True),
        ("SORT_KEY", "question", False),
        ("SORT_KEY", "created_at", False),
        ("AUTH_MODE", "read-only", False),
        ("TOKEN_LIMIT", "10000000", False),
        ("KEYBOARD", "us-international", False),
        ("TOKENIZERS_PARALLELISM", "not-at-all", False),
        ("PAD_TOKEN", "<|endoftext|>", False),
        ("TOKEN_FILE", "secrets/token.txt", False),
    ],
)
def test_credentials_are_hidden_wherever_they_came_from_and_ordinary_words_never(name, value, is_hidden, monkeypatch):
    monkeypatch.setenv(name, value)
    monkeypatch.setenv(secrets.NAMES, name if name.startswith("FILE_") else "")
    assert (value not in secrets.redact(f"It is {value}.")) == is_hidden


def test_a_password_in_any_url_is_hidden():
    assert secrets.redact("GET https://me:p@ss@host:80/a@b failed") == "GET https://me:[password]@host:80/a@b failed"
    assert secrets.redact("http://host:80/a@b") == "http://host:80/a@b"


def test_a_stored_config_names_a_secret_and_looks_it_up_again(monkeypatch, tmp_path):
    monkeypatch.setenv("MY_KEY", "first-key-123")
    with claim(
        Config(model="m", env=[{"id": "e", "args": {"a": "Bearer first-key-123"}}], output_dir=str(tmp_path))
    ) as run:
        assert "first-key" not in run.config.read_text()
    monkeypatch.setenv("MY_KEY", "second-key-456")
    assert with_secrets(run.read_config()).env[0].args == {"a": "Bearer second-key-456"}
    monkeypatch.delenv("MY_KEY")
    with pytest.raises(InputError, match="needs the variable MY_KEY"):
        with_secrets(run.read_config())


def test_a_key_that_was_typed_into_the_config_is_private_and_is_in_no_checkpoint(tmp_path):
    args = {"api_key": "typed-key-123", "url": "https://me:typed123@host/v1"}
    config = Config(model="m", env=[{"id": "e", "args": args}], output_dir=str(tmp_path))
    with claim(config) as run:
        assert (run.read_config().env[0].args, run.config.stat().st_mode & 0o77) == (args, 0)
    assert "123" not in config.model_copy(update={"output_dir": None}).to_toml(to_pass_on=True)


@pytest.mark.parametrize("key", ["sk-proj-abc123", "hf_AbCdEfGhIjKlMnOpQrStUvWxYzAbCdEf", "a1b2c3d4e5f6a7b8c9d0"])
def test_a_key_in_place_of_its_variables_name_is_refused_and_not_shown(key):
    with pytest.raises(InputError, match="not the key") as error:
        load_config(["--model", "m", "--env.0.id", "dataset", "--env.0.args.rewards.judge.api_key_var", key])
    assert key not in str(error.value)
