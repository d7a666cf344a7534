"""Signals end the orchestrator. After SIGTERM it saves first. After SIGINT it does not, since the trainer is gone."""

import asyncio
import signal

from rl_core.stacks import print_stacks_on_request


class Signals:
    """Cancels the task that has created it when either signal comes, and remembers whether to save."""

    def __init__(self) -> None:
        task = asyncio.current_task()
        assert task
        self._task = task
        self.should_save = True
        self.is_ending = False  # once it is set, SIGTERM does nothing, and so cannot interrupt the save

        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self.end)
        loop.add_signal_handler(signal.SIGINT, self._end_without_saving)
        print_stacks_on_request()

    def end(self) -> None:
        if not self.is_ending:
            self.is_ending = True
            self._task.cancel()

    def _end_without_saving(self) -> None:
        self.should_save = False
        self.is_ending = True
        self._task.cancel()
