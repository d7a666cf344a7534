"""This module gives each environment's groups what their algorithm asks for: who samples, and whom it may ask."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace

from orchestrator.algorithm.algorithms import Algorithms
from orchestrator.algorithm.models import AskedModel, GroupModels, ModelServer
from orchestrator.algorithm.teacher import ConnectedTeacher, connect_teacher
from orchestrator.algorithm.teacher_rollouts import TeacherAsSampler
from orchestrator.generation.sampler import Sampler
from orchestrator.worker.protocol import Reply
from rl_core.algorithm.declaration import Need
from rl_core.config import Config, Sampling
from rl_core.launch import Launch
from rl_core.messages import Group


@dataclass
class RolloutSources:
    """Knows the policy, the teacher if there is one, and which algorithm wants what of them."""

    algorithms: Algorithms
    policy: Sampler
    teacher: ConnectedTeacher | None

    @classmethod
    async def connect(
        cls, algorithms: Algorithms, policy: Sampler, config: Config, launch: Launch, stack: AsyncExitStack
    ) -> "RolloutSources":
        must_score = any("teacher_logprobs" in algorithm.declared.needs for algorithm in algorithms.all)
        teacher = await connect_teacher(config, launch, policy, stack, must_score) if algorithms.need_teacher else None
        sources = cls(algorithms, policy, teacher)
        for env in config.env:
            if sources._is_played_by_teacher(env.label):
                policy.reporter.stage(
                    f'the teacher plays "{env.label}", so only the evals show the model\'s own reward'
                )
        return sources

    def sampler_for(self, env: str) -> Callable[..., Awaitable[Reply]]:
        """Returns what answers this environment's model calls in training. Its arguments are `Sampler.answer`'s."""
        if self.teacher and self._is_played_by_teacher(env):
            return TeacherAsSampler(self.teacher.for_rollouts, self.policy).answer
        return replace(self.policy, marks_environment=bool(self.algorithms.of(env).declared.on_environment)).answer

    async def annotate(self, group: Group) -> None:
        for rollout in group.rollouts:
            rollout.by_teacher = self._is_played_by_teacher(group.env)
        await self.algorithms.of(group.env).annotate(group, self._models_for(group))

    def _is_played_by_teacher(self, env: str) -> bool:
        return "teacher_rollouts" in self.algorithms.of(env).declared.needs

    def _models_for(self, group: Group) -> GroupModels:
        policy = self.policy
        changes = {"temperature": 0.0, "enable_thinking": policy.sampling.enable_thinking}
        greedy_policy = replace(policy, sampling=Sampling().model_copy(update=changes))
        needs = self.algorithms.of(group.env).declared.needs

        def asked(title: str, server: ModelServer, need: Need) -> AskedModel:
            return AskedModel(title, server, policy, group.number, None if need in needs else need)

        teacher = asked("the teacher", self.teacher.greedy, "teacher_logprobs") if self.teacher else None
        return GroupModels(asked("the policy", greedy_policy, "policy_logprobs"), teacher, policy.chat, policy.reporter)
