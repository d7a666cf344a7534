"""This v1 taskset has a tool server, and an Env of its own that asks a second time."""

import verifiers.v1 as vf

__all__ = ["AskTwice", "Safes"]


class Safe(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "safe"

    @vf.tool
    def peek(self, number: int) -> str:
        """Shows a safe's combination."""
        return f"code {number + 1}"


class Task(vf.Task[vf.TaskData]):
    @vf.reward
    async def opened(self, trace) -> float:
        return float(trace.last_reply == "21")


class Safes(vf.Taskset[Task, vf.TasksetConfig]):
    def load(self):
        return [Task(vf.TaskData(idx=0, prompt="Open safe 20"), self.config.task)]

    @classmethod
    def toolsets(cls, config):
        return [Safe(vf.SharedToolsetConfig())]


class Config(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()


class AskTwice(vf.Env[Config]):
    async def run(self, task, agents):
        async with agents.player.interaction(task) as talk:
            await talk.turn()
            await talk.turn("Once more?")


if __name__ == "__main__":
    Safe.run()
