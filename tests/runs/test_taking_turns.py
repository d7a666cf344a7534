"""The trainer and the embedded engine take turns. On a CPU too, a service that is off the device has no weights."""

import asyncio

import pytest
from safetensors.torch import load_file

from rl_checks import reference
from rl_core.network.client import InferenceClient
from support.live import Live
from support.runs import assert_engines_agree, rl, rows, write_config

STEPS = 8
TURNS = {"take_turns": True}


def adapter_of(folder):
    return load_file(folder / "run/final/adapter_model.safetensors")


@pytest.fixture(scope="module")
def resident(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("resident")
    rl(*write_config(folder, tiny(), max_steps=STEPS))
    return adapter_of(folder)


def test_taking_turns_gives_the_adapter_of_a_resident_run(tiny, resident, tmp_path):
    settings = {"max_steps": STEPS, "max_staleness": 2, "eval": {"num_examples": 4, "interval": 3}}
    settings["eval"]["env"] = [{"id": "one-word"}]
    done = rl(*write_config(tmp_path, tiny(), inference=TURNS, **settings, max_seq_len=256))
    assert "they take turns" in done.stdout
    assert_engines_agree(rows(tmp_path / "run/metrics.jsonl"))
    assert [row["step"] for row in rows(tmp_path / "run/evals.jsonl") if row["split"] == "eval"] == [0, 3, 6, 8]
    assert reference.relative_error(adapter_of(tmp_path), resident) < 1e-4


@pytest.mark.parametrize("victim", ["inference", "trainer"])
def test_a_run_survives_a_kill_while_inference_sleeps(victim, tiny, resident, tmp_path):
    arguments = write_config(tmp_path, tiny(), inference=TURNS, max_steps=STEPS, checkpoints={"interval": 2})
    with Live(tmp_path, arguments).start() as live:
        live.advance(2)
        (server,), (trainer,) = live.processes("inference"), live.processes("trainer")
        address = server.cmdline()[-2].replace("launch.json", "inference")

        async def is_sleeping():
            async with InferenceClient(address) as client:
                return await client.is_sleeping()

        trainer.suspend()  # so that the next turn of the trainer lasts
        live.until(lambda: asyncio.run(is_sleeping()))
        (server if victim == "inference" else trainer).kill()
        if victim == "inference":
            trainer.resume()
        assert live.end() == 0, live.said
    assert "restarting the trainer and the orchestrator from the checkpoint" in live.said
    assert [row["step"] for row in rows(tmp_path / "run/metrics.jsonl")] == list(range(1, STEPS + 1))
    assert reference.relative_error(adapter_of(tmp_path), resident) < 1e-4
