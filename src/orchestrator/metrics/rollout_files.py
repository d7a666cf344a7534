"""This module writes the files that hold a step's or an eval's rollouts, one rollout a line."""

from pathlib import Path

import msgspec

from rl_core.messages import Group


def write_rollouts(path: Path, groups: list[Group]) -> None:
    rows = []
    for number, group in enumerate(groups):
        group_fields = {
            "env": group.env,
            "example_id": group.example_id,
            "group": number,
            "answer": group.answer,
            "started": round(group.started, 3),
            "finished": round(group.finished, 3),
        }
        rows += [group_fields | msgspec.structs.asdict(rollout) for rollout in group.rollouts]
    path.write_bytes(msgspec.json.Encoder().encode_lines(rows))
