"""A file of prime-rl's trains through the real command, and resumes."""

from support.runs import rl, rows

FILE = """
max_steps = 1
seq_len = 256
model.name = "{model}"
[trainer.model.lora]
[orchestrator]
batch_size = 8
group_size = 4
train.sampling.max_completion_tokens = 4
[[orchestrator.train.source]]
env.taskset = {{ id = "alphabet-sort", max_turns = 1, task.power_per_turn = false }}
"""


def test_it_trains_and_resumes(tiny, tmp_path):
    (tmp_path / "rl.toml").write_text(FILE.format(model=tiny()))
    command = ["@", "rl.toml", "--output-dir", "run", "--eval.num-examples", 0, "--max-seq-len", 512]
    assert "Tercet's own alphabet-sort stands in" in rl(*command, cwd=tmp_path).stdout
    assert rl(*command, "--resume", "--max-steps", 2, cwd=tmp_path).stdout.count("changed:") == 1
    assert [row["rollouts/scored"] for row in rows(tmp_path / "run/metrics.jsonl")] == [8, 8]
