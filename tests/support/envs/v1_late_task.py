"""In this v1 taskset, the episode builds the task that is scored. It runs on verifiers 0.3.1 and 0.4.0."""

import asyncio

import verifiers.v1 as vf

__all__ = ["Numbers", "Reframe"]


class NumberTask(vf.Task[vf.TaskData]):
    @vf.reward(weight=-0.5)
    async def number(self, trace) -> float | None:
        if trace.last_reply == "hang":
            await asyncio.Event().wait()
        if trace.last_reply == "skip":
            return None
        return float(trace.last_reply)

    @vf.reward(weight=2)
    async def shape(self, trace) -> dict[str, float]:
        return {"short": float(len(trace.last_reply) < 4)}

    @vf.metric
    async def broken_metric(self) -> float:
        raise KeyError("no such grade")


class UnscoredTask(vf.Task[vf.TaskData]):
    pass


class Numbers(vf.Taskset[UnscoredTask, vf.TasksetConfig]):
    def load(self):
        return [UnscoredTask(vf.TaskData(idx=0, prompt="Say a number"), self.config.task)]


class Config(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()


class Reframe(vf.Env[Config]):
    async def run(self, task, agents):
        await agents.player.run(NumberTask(task.data, task.config))
