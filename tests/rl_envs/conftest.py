"""The tests of the `dataset` environment share this way to load a table."""

import contextvars
import json

import pytest

from rl_envs import _notes
from rl_envs._data import splits


@pytest.fixture
def load(tmp_path):
    """Writes text, bytes, or rows as JSONL. `load.notices` has all that the user was told, `load.warnings` a part."""
    from rl_envs.dataset import load_environment  # late: verifiers is slow to import

    def warn(text):
        load.notices.append(text)
        load.warnings.append(text)

    def load(data, name="data.csv", rule=splits.BY_ROW, **args):
        if isinstance(data, list):
            data, name = "".join(json.dumps(row) + "\n" for row in data), "data.jsonl"
        if data is not None:
            (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        context = contextvars.copy_context()
        context.run(_notes.LISTENER.set, _notes.Listener(load.notices.append, warn))
        context.run(splits.RULE.set, rule)
        return context.run(load_environment, str(tmp_path / name), **{"eval_fraction": 0.0} | args)

    load.notices = []
    load.warnings = []
    return load
