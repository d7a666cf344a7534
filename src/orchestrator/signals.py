"""How the orchestrator is told to end. After SIGTERM it saves first. After SIGINT it does not: the trainer is gone."""

import asyncio
import signal

from rl_core.stacks import print_stacks_on_request


class Signals:
    def __init__(self) -> None:
        """Either signal cancels the task that makes this."""
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task
        self._task, self.saves, self.ending = task, True, False
        loop.add_signal_handler(signal.SIGTERM, self.end)
        loop.add_signal_handler(signal.SIGINT, self._abandon)
        print_stacks_on_request()

    def end(self) -> None:
        if not self.ending:
            self.ending = True
            self._task.cancel()

    def _abandon(self) -> None:
        self.saves, self.ending = False, True
        self._task.cancel()
