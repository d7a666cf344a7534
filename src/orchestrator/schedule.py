"""The schedule decides which groups may start, and which make the next batch, so that `max_staleness` holds and no
group is discarded.

Step N trains version N - 1. So a group admitted at version V must be trained by step V + 1 + max_staleness.
We admit only as many groups as the steps up to that one can hold, and close a batch only when
every group left behind still has a place in time.
A slow group is thus overtaken until its deadline, and that step waits for it.
"""

from collections.abc import Iterable
from typing import NamedTuple

from rl_core.messages import Batch, Group

BATCHES_AHEAD = 2  # back-pressure: the one the trainer works on, and the next


class Ticket(NamedTuple):
    """The permission to run one group."""

    number: int
    deadline: int  # the step by which the group must be trained


class Schedule:
    """Issues a ticket for each group that may start, and makes batches of the finished groups. It does no I/O."""

    def __init__(self, groups_per_batch: int, max_steps: int, max_staleness: int, steps_done: int = 0) -> None:
        self._groups_per_batch = groups_per_batch
        self._max_staleness = max_staleness
        self.next_step = steps_done + 1
        self.last_step = max_steps
        # The groups that are in no batch yet, oldest first. A group is None while it runs.
        self._open: dict[Ticket, Group | None] = {}
        self._finished_count = 0  # of the open groups
        self._tickets_issued = 0

    def end(self) -> None:
        """Makes the batch that was taken last the run's last."""
        self.last_step = self.next_step - 1

    def admit(self, version: int) -> list[Ticket]:
        """Returns a ticket for each group that may start now that inference has `version`."""
        deadline = min(version + 1 + self._max_staleness, self.last_step)
        steps_to_fill = deadline - self.next_step + 1
        room = steps_to_fill * self._groups_per_batch - len(self._open)
        tickets = [Ticket(self._tickets_issued + offset, deadline) for offset in range(room)]
        self._tickets_issued += len(tickets)
        self._open |= dict.fromkeys(tickets)
        return tickets

    def finish(self, ticket: Ticket, group: Group | None) -> None:
        """Takes a ticket's result. Without a group, the ticket's place goes to another example."""
        if group:
            self._open[ticket] = group
            self._finished_count += 1
        else:
            del self._open[ticket]

    def take_batch(self, version: int) -> Batch | None:
        """Returns the next batch, of the oldest finished groups, or None if it must wait."""
        if self._finished_count < self._groups_per_batch:
            return None
        if self.next_step > min(version + BATCHES_AHEAD, self.last_step):
            return None
        oldest_ticket, oldest_group = next(iter(self._open.items()))
        if oldest_group is None and oldest_ticket.deadline <= self.next_step:
            return None  # this step must wait for it. That is the common case, so it is found before any search

        finished = [(ticket, group) for ticket, group in self._open.items() if group is not None]
        chosen = dict(finished[: self._groups_per_batch])
        left_behind = {ticket: group for ticket, group in self._open.items() if ticket not in chosen}
        if not self._fit_later_steps(left_behind):
            return None

        batch = Batch(self.next_step, list(chosen.values()))
        self._open = left_behind
        self._finished_count -= self._groups_per_batch
        self.next_step += 1
        return batch

    def _fit_later_steps(self, tickets: Iterable[Ticket]) -> bool:
        """Tells whether these groups would all be in time if they filled the steps after the next, in this order."""
        for position, ticket in enumerate(tickets):
            step = self.next_step + 1 + position // self._groups_per_batch
            if step > ticket.deadline:
                return False
        return True
