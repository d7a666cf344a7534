"""With needs="teacher_rollouts", the teacher takes the place of the sampler in training."""

from dataclasses import dataclass

from jinja2 import TemplateError

from orchestrator.algorithm.models import ModelServer
from orchestrator.envs.scores import Exchanges
from orchestrator.generation.sampler import Sampler
from orchestrator.worker.protocol import Reply, TurnRequest
from rl_core.errors import InputError


@dataclass
class TeacherAsSampler:
    """Has the teacher play an environment, and gives each of its replies the policy's own tokens."""

    teacher: ModelServer
    policy: Sampler

    async def answer(
        self, group: int | str, request: TurnRequest, history: Exchanges, cohort: str = "", first_rollout: int = 0
    ) -> Reply:
        # The history has the policy's tokens, so the teacher renders each turn afresh.
        reply = await self.teacher.answer(f"{group}/{first_rollout}/{len(history)}", request, [])
        if reply.error:
            return reply
        policy = self.policy
        try:
            prompt_ids, reply_ids = policy.chat.tokenize_reply(
                request.messages, reply.message, request.tools, policy.sampling.enable_thinking, not history
            )
        except (TemplateError, InputError, ValueError) as error:
            return Reply(request.call, error=f"the teacher's reply does not suit the model's chat template: {error}")
        if reply.finish_reason == "length" and len(reply_ids) > 1:
            reply_ids = reply_ids[:-1]  # the student must not learn to stop where the teacher was cut off

        room = policy.max_seq_len - len(prompt_ids)
        if room < 1:
            return policy.refuse_long_prompt(request, prompt_ids)
        finish_reason = "length" if len(reply_ids) > room else reply.finish_reason
        reply_ids = reply_ids[:room]
        version = policy.router.versions.newest.version
        return Reply(request.call, reply.message, finish_reason, prompt_ids, reply_ids, [0.0] * len(reply_ids), version)
