"""This module writes and reads the files that hold a step's or an eval's rollouts, one rollout a line."""

from contextlib import suppress
from pathlib import Path

import msgspec

from rl_core import files
from rl_core.messages import Group, Rollout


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


def read_groups(path: Path, env: str, reward_range: tuple[float, float]) -> list[Group]:
    """Returns one environment's groups. A file that is missing has none, and a damaged row is left out."""
    groups: dict[int, Group] = {}
    for row in files.read_rows(path):
        with suppress(msgspec.ValidationError, KeyError):
            rollout = msgspec.convert(row, Rollout)
            if row["env"] == env:
                group = Group(env, row["example_id"], [], answer=row["answer"], reward_range=reward_range)
                groups.setdefault(row["group"], group).rollouts.append(rollout)
    return list(groups.values())
