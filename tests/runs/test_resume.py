"""A run that is killed, stopped and resumed, against one that is left alone. Then its export."""

import json
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from rl.export.export import export
from rl_checks import models, reference
from rl_core.config import Sampling
from rl_core.errors import RunError
from rl_core.messages import Weights
from rl_core.network.client import InferenceClient
from support.live import Live
from support.runs import env, rl, rows, turns_of, write_config
from support.servers import serve

STEPS = 30
PARENTS = "orchestrator orchestrator.worker"  # of the processes that must not be left as orphans


def config(folder, model):
    return write_config(
        folder,
        model,
        env=[env("unruly", orders=str(folder), size=25, children=True)],
        max_steps=STEPS,
        learning_rate=1e-3,
        lora={"r": 5},  # two ranks cannot split it evenly
        optimizer={"warmup_steps": 3, "decay": "linear"},
        buffer={"easy_threshold": 0.3, "easy_fraction": 0.5},
        eval={"interval": 10, "num_examples": 4, "rollouts_per_example": 4},
        checkpoints={"interval": 4, "keep_last": 2},
        adapters={"interval": 1, "keep_last": 3},
    )


@pytest.fixture(scope="module")
def calm(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calm")
    rl(*config(folder, tiny()))
    return folder / "run"


@pytest.fixture(scope="module")
def broken(tiny, tmp_path_factory):
    folder, said = tmp_path_factory.mktemp("broken"), {}
    with Live(folder, config(folder, tiny())).start(fresh=PARENTS) as live:
        live.until(lambda: live.step >= 6)
        live.launcher.kill()
        live.end()

        live.start("--resume", fresh=PARENTS).until(lambda: "starting the services" in live.said)
        said["second launch"] = [rl("@", folder / "config.toml", *more, status=2).stderr for more in ([], ["--resume"])]
        live.until(lambda: live.step >= 13)
        live.launcher.send_signal(signal.SIGINT)
        assert live.end() == 130
        said["stop"], said["stopped at"] = live.said, live.step
        shutil.copytree(live.run, folder / "stopped")
    rl("--resume", live.run)
    return live.run, said


def test_a_killed_and_resumed_run_samples_and_ends_as_an_unbroken_one(calm, broken):
    run, _ = broken
    for step in range(1, STEPS + 1):
        ours, theirs = (rows(each / f"rollouts/step_{step}.jsonl") for each in (run, calm))
        assert [each["turns"][0]["sampled_ids"] for each in ours] == [
            each["turns"][0]["sampled_ids"] for each in theirs
        ]
    metrics = rows(run / "metrics.jsonl")
    assert [row["step"] for row in metrics] == list(range(1, STEPS + 1))
    assert sum(row["groups/skipped"] for row in metrics) > 0
    assert sorted(times := [row["time/elapsed"] for row in metrics]) == times
    ours, theirs = ([row | {"fingerprint": ""} for row in rows(each / "evals.jsonl")] for each in (run, calm))
    assert ours == theirs  # the environment's args name each run's own folder
    assert len({row["fingerprint"] for row in rows(run / "evals.jsonl")}) == 1
    ours, theirs = (load_file(each / "final/adapter_model.safetensors") for each in (run, calm))
    assert reference.relative_error(ours, theirs) < 1e-4


def test_ctrl_c_saves_the_last_step_and_a_live_folder_is_refused(broken):
    _, said = broken
    assert f"Step {said['stopped at']} is saved. Continue with: rl --resume" in said["stop"]
    assert all("in use by a live run" in error for error in said["second launch"])


def test_a_checkpoint_moves_from_one_rank_to_two_and_back(calm, broken, tmp_path):
    """The ranks sum in another order, and in time that changes a sampled token. So each stretch is short."""
    run, first = shutil.copytree(broken[0].with_name("stopped"), tmp_path / "run"), broken[1]["stopped at"]
    flags = ["--optimizer.decay", "none", "--adapters.keep-last", -1, "--eval.num-examples", 0]
    said = rl("--resume", run, "--trainer.ranks", 2, "--max-steps", first + 2, *flags).stdout
    assert "changed: trainer.ranks: unset -> 2" in said
    assert len([*run.glob(f"checkpoints/step_{first + 2}/optimizer-*")]) == 2
    rl("--resume", run, "--trainer.ranks", 1, "--max-steps", first + 4)
    assert (run / f"adapters/final-step_{first + 2}/adapter_model.safetensors").exists()

    # Plain PEFT and AdamW, from the one-rank checkpoint, on the same rollouts.
    saved = broken[0].with_name("stopped") / f"checkpoints/step_{first}"
    model, stored = (
        reference.load(json.loads((saved / "checkpoint.json").read_bytes())["base"]["folder"], saved),
        load_file(saved / "optimizer-00000.safetensors"),
    )
    weights = {name.replace(".default", ""): each for name, each in model.named_parameters() if each.requires_grad}
    optimizer, before = (
        torch.optim.AdamW(weights.values(), lr=1e-3, weight_decay=0),
        load_file(saved / "adapter_model.safetensors"),
    )
    for name, each in weights.items():
        optimizer.state[each] = {key: stored[f"{name}.{key}"].clone() for key in ("step", "exp_avg", "exp_avg_sq")}
    for step in range(first + 1, first + 5):
        rollouts = rows(run / f"rollouts/step_{step}.jsonl")
        logprobs = reference.logprobs(model, [turns_of(each)[0] for each in rollouts])
        optimizer.zero_grad()
        torch.cat([-each["advantage"] * own for each, own in zip(rollouts, logprobs, strict=True)]).mean().backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.step()
    final = load_file(run / "final/adapter_model.safetensors")
    moves = [{name: each[name] - before[name] for name in before} for each in (final, weights)]
    assert reference.relative_error(*moves) < 1e-3


def test_the_last_checkpoints_the_best_and_the_snapshots_are_kept(calm):
    evals = {row["step"]: row["reward"] for row in rows(calm / "evals.jsonl") if row["step"]}
    assert list(evals) == [10, 20, 30]
    assert {path.name for path in calm.glob("checkpoints/*")} == {
        f"step_{n}" for n in (28, 30, max(evals, key=evals.get))
    }
    assert sorted(path.name for path in calm.glob("adapters/*")) == ["step_28", "step_29", "step_30"]
    assert not [*calm.glob("weights/*")]
    assert {path.suffix for path in calm.glob("checkpoints/*/*")} == {".json", ".safetensors", ".toml"}


def test_what_cannot_be_resumed_is_refused_and_left_as_it_was(broken, tiny, tmp_path):
    run = shutil.copytree(broken[0].with_name("stopped"), tmp_path / "run")
    other = models.build("llama", tmp_path / "other", initializer_range=0.1)
    before = {path: path.read_bytes() for path in run.rglob("*.*") if path.is_file()}
    for flags, message in [
        (["--lora.r", 8], "lora.r: 5 -> 8"),
        (["--lora.target-modules", "q_proj"], "adapter's shape"),
        (["--model", other], "has other weights"),
        (["--model", "some/other"], "must keep its model"),
        (["--max-steps", 3], "has reached step"),
    ]:
        assert message in rl("--resume", run, *flags, status=2).stderr
    assert "--resume" in rl("@", run / "config.toml", "--output-dir", run, status=2).stderr
    assert "is complete at step 30" in rl("@", broken[0] / "config.toml", "--resume").stdout
    (run / "checkpoints").rename(tmp_path / "aside")
    assert "nothing to resume" in rl("--resume", run, status=2).stderr
    (tmp_path / "aside").rename(run / "checkpoints")
    assert before == {path: path.read_bytes() for path in run.rglob("*.*") if path.is_file()}


@pytest.fixture(scope="module")
def exported(calm, tmp_path_factory):
    """Version 29, which trained step 30: so `tokens/` has the trainer's own logprobs under it."""
    folder = tmp_path_factory.mktemp("exported")
    rl("export", calm, "--step", 29, "--output", folder / "adapter")
    rl("export", calm / "adapters/step_29", "--output", folder / "merged", "--merge")
    return folder


def test_exports_give_the_trainers_logprobs_in_transformers(exported, calm, tiny):
    turns = [turns_of(each)[0] for each in rows(calm / "rollouts/step_30.jsonl")]
    trainers = load_file(calm / "tokens/step_30.safetensors")["old_logprobs"]
    loaded = [reference.load(tiny(), exported / "adapter"), reference.load(exported / "merged"), reference.load(tiny())]
    adapter, merged, base = [
        (torch.cat(reference.logprobs(each, turns)) - trainers).nan_to_num().abs().max() for each in loaded
    ]
    assert max(adapter, merged) < 1e-4 < 0.5 < base
    assert AutoTokenizer.from_pretrained(exported / "merged").chat_template == models.CHATML
    card = (exported / "merged/README.md").read_text()
    assert "29 steps" in card
    assert str(tiny().parent) not in card


async def sampled_by(address, name, tiny, exported):
    async with InferenceClient(address) as client:
        if name == "export":
            await client.load_adapter(name, exported / "adapter")
        turn = await client.sample(Weights(name, 0), [5, 6, 7], Sampling(max_tokens=20), 0, ignore_eos=True)
        if name == "export":
            await client.unload_adapter(name)
    assert reference.mismatch(reference.load(tiny(), exported / "adapter"), [turn])[1] < 1e-4
    assert reference.mismatch(reference.load(tiny()), [turn])[1] > 1e-2


async def test_a_server_applies_the_exported_adapter(server, tiny, exported):
    await sampled_by(server, "export", tiny, exported)


@pytest.fixture
def merged_server(exported, on_vllm, tmp_path):
    with serve(exported / "merged", tmp_path, **on_vllm) as address:
        yield address


async def test_vllm_serves_the_merged_model(merged_server, tiny, exported):
    await sampled_by(merged_server, str(exported / "merged"), tiny, exported)


def test_a_resume_that_fails_leaves_a_complete_run_complete_and_damage_is_not_exported(calm, tmp_path):
    run = shutil.copytree(calm, tmp_path / "run")
    rl("--resume", run, "--max-steps", 40, "--env.0.args.typo", 1, status=2)
    assert (run / "config.toml").read_bytes() == (calm / "config.toml").read_bytes()
    (weights := run / "final/adapter_model.safetensors").write_bytes(weights.read_bytes()[:-4] + b"\xff" * 4)
    assert "checkpoints/step_30" in rl("export", run, "--output", tmp_path / "a", status=2).stderr


def test_a_checkpoint_that_is_pruned_during_its_export_is_not_exported_in_part(calm, tmp_path, monkeypatch):
    run, copy = shutil.copytree(calm, tmp_path / "run"), shutil.copyfile

    def copy_and_prune(source, target):
        copy(source, target)
        shutil.rmtree(source.parent)

    monkeypatch.setattr(shutil, "copyfile", copy_and_prune)
    with pytest.raises(RunError, match="step_28 was removed"):
        export(run, tmp_path / "a", step="28")
    assert [*tmp_path.iterdir()] == [run]


def test_an_export_takes_the_final_weights_by_default_and_overwrites_nothing(calm, tmp_path):
    assert "step 30" in rl("export", calm, "--output", tmp_path).stdout
    assert (tmp_path / "adapter_model.safetensors").read_bytes() == (
        calm / "final/adapter_model.safetensors"
    ).read_bytes()
    assert "not empty" in rl("export", calm, "--output", tmp_path, status=2).stderr
    assert "28, 29, 30" in rl("export", calm, "--output", tmp_path / "a", "--step", 3, status=2).stderr
    assert "neither a run folder" in rl("export", tmp_path, "--output", tmp_path / "a", status=2).stderr
