"""Which groups may start, and which make the next batch, so that `max_staleness` holds and no group is discarded.

Step N trains version N - 1. So a group admitted at version V must be trained by step V + 1 + max_staleness.
We admit only as many groups as the steps up to that one can hold, and close a batch only when
every group left behind still has a place in time. A slow group is thus overtaken until its last step, which waits.
"""

from typing import NamedTuple

from rl_core.messages import Batch, Group

BATCHES_AHEAD = 2  # back-pressure: the one the trainer works on, and the next


class Ticket(NamedTuple):
    number: int
    last_step: int


class Schedule:
    def __init__(self, groups_per_batch: int, max_steps: int, max_staleness: int, steps_done: int = 0) -> None:
        self._size, self.last_step, self._max_staleness = groups_per_batch, max_steps, max_staleness
        self._open: dict[Ticket, Group | None] = {}  # oldest first; None while it runs
        self._issued = self._finished = 0  # the second counts only open groups
        self.next_step = steps_done + 1

    def end(self) -> None:
        """Makes the batch that was taken last the run's last."""
        self.last_step = self.next_step - 1

    def admit(self, version: int) -> list[Ticket]:
        """Tickets for the groups that may start now that inference has `version`."""
        last_step = min(version + 1 + self._max_staleness, self.last_step)
        room = (last_step - self.next_step + 1) * self._size - len(self._open)
        tickets = [Ticket(self._issued + offset, last_step) for offset in range(room)]
        self._issued += len(tickets)
        self._open |= dict.fromkeys(tickets)
        return tickets

    def finish(self, ticket: Ticket, group: Group | None) -> None:
        """Without a group, the ticket's place goes to another example."""
        if group:
            self._open[ticket] = group
            self._finished += 1
        else:
            del self._open[ticket]

    def take_batch(self, version: int) -> Batch | None:
        if self._finished < self._size or self.next_step > min(version + BATCHES_AHEAD, self.last_step):
            return None
        oldest, its_group = next(iter(self._open.items()))
        if its_group is None and oldest.last_step <= self.next_step:  # the usual wait, known without a search
            return None
        finished = [(ticket, group) for ticket, group in self._open.items() if group is not None]
        chosen = dict(finished[: self._size])
        left = {ticket: group for ticket, group in self._open.items() if ticket not in chosen}
        late = any(ticket.last_step <= self.next_step + place // self._size for place, ticket in enumerate(left))
        if late:
            return None
        self._open, self._finished = left, self._finished - self._size
        self.next_step += 1
        return Batch(self.next_step - 1, list(chosen.values()))
