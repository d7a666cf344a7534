"""The real W&B client, offline."""

import json
import struct

import pytest
from wandb.proto.wandb_internal_pb2 import Record

from support.runs import rl, rows, write_config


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


def test_one_run_holds_the_metrics_and_completions_but_no_secret(tiny, tmp_path):
    (tmp_path / "secrets.env").write_text("WANDB_MODE=offline\nTASK_KEY=hunter2\n")
    settings = {"wandb": {"project": "tests", "name": "first"}, "env_file": ["secrets.env"]}
    rl(*write_config(tmp_path, tiny(), {"secret": "TASK_KEY"}, **settings))

    (file,) = tmp_path.glob("run/logs/wandb/offline-run-*/*.wandb")
    records = list(read_records(file.read_bytes()))
    run = next(record.run for record in records if record.HasField("run"))
    assert (run.project, run.display_name) == ("tests", "first")
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [0]
    history = [
        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    for logged, row in zip(history, rows(tmp_path / "run/metrics.jsonl"), strict=True):
        assert {key: logged[key] for key in row} == pytest.approx(row)

    (table,) = file.parent.glob("files/media/table/*.json")
    first = rows(tmp_path / "run/rollouts/step_1.jsonl")[0]
    assert first["completion"][0]["content"] in json.loads(table.read_bytes())["data"][0][4]
    assert not [path for path in tmp_path.glob("run/**/*") if path.is_file() and b"hunter2" in path.read_bytes()]
