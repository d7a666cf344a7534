import json

from rl_core import secrets


def test_a_secret_is_hidden_also_as_repr_and_json_write_it(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", value := 'hunter2\\x"é')
    monkeypatch.setenv(secrets.NAMES, "DB_PASSWORD")
    assert secrets.redact([value, repr(value), json.dumps(value)]) == [
        "[DB_PASSWORD]",
        "'[DB_PASSWORD]'",
        '"[DB_PASSWORD]"',
    ]
