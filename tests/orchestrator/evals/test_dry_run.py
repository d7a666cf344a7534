"""The dry run, through the real orchestrator."""

from support.instant import orchestrate
from support.runs import env


async def test_a_dry_run_scores_four_groups_of_each_split_and_trains_nothing(tiny, tmp_path):
    result = await orchestrate(tmp_path, tiny(), dry_run=True, env=[env("digits")], eval={"num_examples": 20})
    assert result.status == 0, result.said
    assert "weight-sync check passed" in result.said
    evals = [(row["split"], row["examples"], row["rollouts"]) for row in result.rows("evals.jsonl")]
    assert evals == [("train", 4, 16), ("eval", 4, 4)]
    assert not (result.folder / "metrics.jsonl").exists()
    assert not (result.folder / "final").exists()
