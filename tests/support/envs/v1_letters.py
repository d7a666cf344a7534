"""This v1 taskset runs on verifiers 0.3.1 and 0.4.0 alike."""

import sys
import zlib

import verifiers.v1 as vf

__all__ = ["Letters"]


class Config(vf.TasksetConfig):
    size: int = 20
    broken: bool = False


class Data(vf.TaskData):
    broken: bool
    answer: int = 0


class Task(vf.Task[Data]):
    @vf.reward(weight=0.5)
    async def arbitrary(self, trace) -> float:
        if self.data.broken:
            raise KeyError("no such grade")
        return zlib.crc32(trace.last_reply.encode()) / 2**32

    @vf.metric
    async def classic_api(self) -> float:
        return float(hasattr(sys.modules["verifiers"], "SingleTurnEnv"))


class Letters(vf.Taskset[Task, Config]):
    def load(self):
        tasks = []
        for row in range(self.config.size):
            data = Data(idx=row, system_prompt="Be brief.", prompt=f"Task {row}", broken=self.config.broken)
            tasks.append(Task(data, self.config.task))
        return tasks
