"""A cohort names the requests that the embedded engine must start together, so that one seed gives one result."""

import asyncio
import uuid


class Cohort:
    """Stands for the groups that start at once. Their first rounds start together, and then their extra rounds."""

    def __init__(self, groups: int, group_size: int) -> None:
        self.first_round = f"{uuid.uuid4().hex}/{groups * group_size}"
        self._extra_round = uuid.uuid4().hex
        self._extra_rollouts = 0
        self._first_rounds_done = asyncio.Barrier(groups)

    async def join_extra_round(self, rollouts: int) -> str:
        """Waits until every group has said how many more rollouts it needs, and returns the name for those."""
        self._extra_rollouts += rollouts
        await self._first_rounds_done.wait()
        return f"{self._extra_round}/{self._extra_rollouts}"
