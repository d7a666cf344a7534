"""The real W&B client, offline."""

import json
import socket
import struct

import pytest
from wandb.proto.wandb_internal_pb2 import Record

from support.instant import orchestrate
from support.runs import env, rl, rows, write_config


def read_records(data):
    """A .wandb file is a LevelDB log: blocks of 32 KiB, holding records or pieces of them, each under a header."""
    at, pending = 7, b""
    while at < len(data):
        if (left := -at % 2**15) < 7:
            at += left
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # whole, or a last piece
            yield Record.FromString(pending)
            pending = b""


def history_of(records):
    return [
        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]


def test_one_run_holds_the_metrics_and_completions_but_no_secret(tiny, tmp_path):
    (tmp_path / "secrets.env").write_text("WANDB_MODE=offline\nTASK_KEY=hunter2\n")
    settings = {"wandb": {"project": "tests", "name": "first"}, "env_file": ["secrets.env"]}
    done = rl(*write_config(tmp_path, tiny(), {"secret": "TASK_KEY"}, **settings))

    (file,) = tmp_path.glob("run/logs/wandb/offline-run-*/*.wandb")
    records = list(read_records(file.read_bytes()))
    run = next(record.run for record in records if record.HasField("run"))
    assert (run.project, run.display_name) == ("tests", "first")
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [0]
    for logged, row in zip(history_of(records), rows(tmp_path / "run/metrics.jsonl"), strict=True):
        assert {key: logged[key] for key in row} == pytest.approx(row)

    (table,) = file.parent.glob("files/media/table/*.json")
    first = rows(tmp_path / "run/rollouts/step_1.jsonl")[0]
    assert first["completion"][0]["content"] in json.loads(table.read_bytes())["data"][0][4]
    assert "the key [TASK_KEY] was refused" in done.stdout
    assert "my key is [TASK_KEY]" in (tmp_path / "run/logs/env-0.log").read_text()
    assert not [path for path in tmp_path.glob("run/**/*") if path.is_file() and b"hunter2" in path.read_bytes()]


async def test_steps_that_are_trained_again_continue_the_run_and_are_not_sent_twice(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    settings = {"env": [env("digits")], "wandb": {}, "checkpoints": {"interval": 2}}
    await orchestrate(tmp_path, tiny(), max_steps=4, **settings)
    await orchestrate(tmp_path, tiny(), max_steps=6, resume=2, **settings)
    parts = [[*read_records(file.read_bytes())] for file in sorted(tmp_path.glob("run/logs/wandb/offline-*/*.wandb"))]
    assert [[row["step"] for row in history_of(records)] for records in parts] == [[1, 2, 3, 4], [5, 6]]
    assert len({record.run.run_id for records in parts for record in records if record.HasField("run")}) == 1


async def test_training_goes_on_offline_when_the_service_is_down(tiny, tmp_path, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        monkeypatch.setenv("WANDB_INIT_TIMEOUT", "3")
        monkeypatch.setenv("HOME", str(tmp_path))
        result = await orchestrate(tmp_path, tiny(), env=[env("digits")], wandb={})
    assert result.status == 0, result.said
    assert "it logs offline" in result.said
    (file,) = tmp_path.glob("run/logs/wandb/offline-run-*/*.wandb")
    assert len(history_of(read_records(file.read_bytes()))) == 4
