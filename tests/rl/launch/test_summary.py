"""How a run's last lines judge scripted evals and validation losses."""

import json
import shlex

import pytest

from rl.console import RunConsole
from rl.export.export import _folder_of_step
from rl.launch.summary import summarised
from rl_core.config import Config
from rl_core.errors import NothingToLearn
from rl_core.run.folder import RunFolder

RL = Config(model="m", env=[{"id": "task"}])
SFT = Config(model="m", env=[], sft={"data": "chats.jsonl"})


@pytest.fixture
def folder(tmp_path):
    run = RunFolder(tmp_path / "my run")
    for inner in (run.final, run.eval_rollouts, run.validation, run.checkpoints):
        inner.mkdir(parents=True)
    return run


def append(path, rows):
    with path.open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def record_evals(folder, solved_by_step, env="task", held_out=True):
    """At each step, the model solves these of 100 examples."""
    for step, solved in solved_by_step.items():
        file = f"evals/{env}-{step}.jsonl"
        append(folder.path / file, [{"group": n, "example_id": n, "reward": float(n in solved)} for n in range(100)])
        figures = {"reward": len(solved) / 100, "examples": 100, "rollouts": 100, "missing": 0, "held_out": held_out}
        append(folder.evals, [{"step": step, "split": "eval", "env": env, "file": file, **figures}])
        if step:
            folder.checkpoint(step).mkdir(exist_ok=True)


def record_rl(folder, solved_by_step, grad_norm=1.0, **options):
    append(folder.metrics, [{"step": step, "grad_norm": grad_norm} for step in range(1, max(solved_by_step) + 1)])
    record_evals(folder, solved_by_step, **options)


def record_sft(folder, losses_by_step):
    """Each loss is that of one example of ten tokens, as the mean over them."""
    for step, losses in losses_by_step.items():
        append(folder.validation_file(step), [{"total": 10 * loss, "tokens": 10} for loss in losses])
        if step:
            append(folder.metrics, [{"step": step, "grad_norm": 1.0, "val/loss": sum(losses) / len(losses)}])
            folder.checkpoint(step).mkdir()


@pytest.fixture
def summary(folder, capsys):
    def printed_lines(config=RL):
        with summarised(config, folder, RunConsole()):
            pass
        return [line.partition("] ")[2] for line in capsys.readouterr().out.splitlines()]

    return printed_lines


@pytest.mark.parametrize(
    ("after", "finding"),
    [
        (range(52), "the model improved"),  # 12 gains and no loss. Unpaired, 52% against 40% would be noise
        (range(20, 66), "the model did not improve beyond noise"),  # 26 gains and 20 losses
        (range(42), "the model did not improve beyond noise"),
        (range(20), "the model got worse"),
    ],
)
def test_the_last_line_says_whether_the_model_improved(after, finding, folder, summary):
    record_rl(folder, {0: range(40), 5: after})
    assert summary()[-1].startswith(f'done: {finding}; accuracy on 100 held-out examples of "task": 40.0% before')


def test_environments_that_differ_are_named(folder, summary):
    record_rl(folder, {0: range(40), 5: range(80)})
    record_evals(folder, {0: range(40), 5: range(10)}, env="other")
    assert summary()[-1].startswith('done: the model improved on "task", and got worse on "other";')


def test_training_examples_prove_nothing(folder, summary):
    record_rl(folder, {0: range(40), 5: range(90)}, held_out=False)
    assert summary()[-1].startswith("done: with no held-out score, it is unknown whether the model improved")


def test_a_run_without_any_gradient_says_so_whatever_its_evals_show(folder, summary):
    record_rl(folder, {0: range(40), 5: range(60)}, grad_norm=0.0)
    assert summary()[-1].startswith("done: no step had a gradient")


def test_a_run_without_steps_claims_nothing(folder, summary):
    folder.final.rmdir()
    assert summary() == []


def test_a_run_that_stops_for_lack_of_signal_still_ends_with_its_finding(folder):
    record_rl(folder, {0: range(40), 2: range(70), 5: range(10)})
    with pytest.raises(NothingToLearn) as raised, summarised(RL, folder, RunConsole()):
        raise NothingToLearn("no signal")
    *_, offer, last = str(raised.value).splitlines()
    assert offer.startswith("step 2 beats the last")
    assert last.startswith("the model got worse")


def test_a_better_earlier_step_comes_with_the_command_that_exports_it(folder, summary):
    record_rl(folder, {0: range(20), 2: range(50), 4: range(80), 6: range(50)})
    *_, offer, last = summary()
    assert offer.startswith("step 4 beats the last step beyond noise (eval reward 0.800 against 0.500)")
    words = shlex.split(offer.partition(" with: ")[2])
    assert words == ["rl", "export", str(folder.path), "--step", "4", "--output", f"{folder.path}-step-4"]
    assert _folder_of_step(folder, words[4]) == folder.checkpoint(4)
    assert last.startswith("done: the model improved")


@pytest.mark.parametrize(("earlier_evals", "is_offered"), [(1, True), (30, False)])
def test_the_best_of_many_evals_must_lead_by_more(earlier_evals, is_offered, folder, summary):
    """With 14 gains and 4 losses, McNemar's z is 2.4. One of 30 evals often gets that far by luck."""
    solved = dict.fromkeys(range(earlier_evals + 2), range(50)) | {1: range(4, 64)}
    record_rl(folder, solved)
    assert any("beats the last" in line for line in summary()) == is_offered


HARD_AND_EASY = [1.0, 3.0] * 20


@pytest.mark.parametrize(
    ("changes", "finding"),
    [
        ([-0.1, -0.2] * 20, "improved; validation loss on 40 held-out examples: 2.0000 before, 1.8500 after"),
        ([-0.5, 0.4] * 20, "did not improve beyond noise"),
        ([0.1, 0.2] * 20, "got worse"),
    ],
)
def test_sft_is_judged_by_the_paired_validation_loss(changes, finding, folder, summary):
    record_sft(folder, {0: HARD_AND_EASY, 5: [sum(pair) for pair in zip(HARD_AND_EASY, changes, strict=True)]})
    assert summary(SFT)[-1].startswith(f"done: the model {finding}")


def test_sft_that_overfits_offers_its_best_step(folder, summary):
    record_sft(folder, {0: HARD_AND_EASY, 5: [0.5, 1.5] * 20, 10: [0.7, 1.9] * 20})
    assert summary(SFT)[-2].startswith(
        "step 5 beats the last step beyond noise (validation loss 1.0000 against 1.3000)"
    )


def test_sft_compares_no_losses_across_a_change_of_its_examples(folder, summary):
    record_sft(folder, {0: HARD_AND_EASY, 5: [0.5, 1.5] * 20})
    changes = [{"step": step, "label": "sft", "fingerprints": {"eval": name}} for step, name in [(0, "a"), (2, "b")]]
    append(folder.fingerprints, changes)
    assert summary(SFT)[-1].startswith("done: it is unknown whether the model improved; validation loss 1.0000 after")
