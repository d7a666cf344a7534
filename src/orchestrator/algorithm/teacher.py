"""This module reaches the teacher: a server that the launcher has started, or an endpoint that the config names."""

from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.algorithm.models import ModelServer
from orchestrator.chat.template import ChatTemplate
from orchestrator.generation.router import Router
from orchestrator.generation.sampler import Sampler
from orchestrator.generation.serving import BASE, LoraServing
from orchestrator.generation.versions import Versions
from orchestrator.generation.weight_sync_check import adapter_has_effect
from rl_core.config import Config, Sampling
from rl_core.errors import InputError
from rl_core.events import Reporter
from rl_core.images.store import ImageStore
from rl_core.launch import TEACHER, Launch
from rl_core.messages import Weights
from rl_core.network.client import InferenceClient, InferenceError


@dataclass
class ConnectedTeacher:
    """Holds the teacher twice, with two settings for sampling."""

    for_rollouts: ModelServer
    greedy: ModelServer


async def connect_teacher(
    config: Config, launch: Launch, policy: Sampler, stack: AsyncExitStack, must_score: bool
) -> ConnectedTeacher:
    """Waits for the teacher. If it must score the policy's tokens, this refuses one that has other tokens."""
    assert config.teacher
    overrides = config.teacher.sampling.model_dump(exclude_none=True) if config.teacher.sampling else {}
    sampling = config.sampling.model_copy(update=overrides)
    # What suits the policy's short turns would cut off a judge's verdict.
    greedy = Sampling().model_copy(update=overrides | {"temperature": 0.0})
    policy.reporter.status("waiting for the teacher")

    if config.teacher.client:
        from orchestrator.algorithm.teacher_endpoint import connect_endpoint  # late: OpenAI's client is slow to import

        images = ImageStore(launch.folder.images)
        endpoint = await connect_endpoint(
            config.teacher.model, config.teacher.client, policy.chat, images, stack, must_score
        )
        teacher = ConnectedTeacher(endpoint.with_sampling(sampling), endpoint.with_sampling(greedy))
        client, served_name = endpoint.client, config.teacher.model
    else:
        served = await _connect_served(config, launch, policy.reporter, stack)
        teacher = ConnectedTeacher(replace(served, sampling=sampling), replace(served, sampling=greedy))
        client, served_name = await stack.enter_async_context(InferenceClient(launch.teacher_address)), TEACHER
    if must_score:
        await _check_same_tokens(client, served_name, config.teacher.model, policy.chat)
    policy.reporter.stage(f"teacher ready: {config.teacher.model}")
    return teacher


async def _connect_served(config: Config, launch: Launch, reporter: Reporter, stack: AsyncExitStack) -> Sampler:
    """A router gives a restarted server its adapter back, as it does for the policy."""
    served = launch.teacher
    assert served
    router = Router(Versions(launch.teacher_dir, LoraServing()), reporter)
    await stack.enter_async_context(router.connected(lambda: [launch.teacher_address]))
    chat = ChatTemplate(served.model_dir, config.trust_remote_code, served.setup, ImageStore(launch.folder.images))
    await router.wait_until_up("the teacher")

    weights = BASE
    if served.adapter_dir:
        weights = Weights(f"teacher-{launch.attempt}", 0)  # the server may still hold that of an earlier attempt
        (launch.teacher_dir / weights.name).symlink_to(Path(served.adapter_dir))
        router.load_weights(weights)
        if not await adapter_has_effect(router, chat, weights):
            raise InputError("the teacher's adapter changes nothing: it is untrained, or the server ignores it.")
    return Sampler(router, chat, reporter, config.sampling, served.max_seq_len, config.seed, weights)


async def _check_same_tokens(client: InferenceClient, served_name: str, name: str, chat: ChatTemplate) -> None:
    """Has the teacher spell out every token id of the policy. Tokenizers tidy spaces differently, so those are cut."""
    ids = list(range(chat.vocabulary_size))
    try:
        agrees = (await client.detokenize(served_name, ids)).replace(" ", "") == chat.decode(ids).replace(" ", "")
    except (InferenceError, LookupError, ValueError) as error:
        raise InputError(
            f'the tokenizer of the teacher "{name}" cannot be compared with the model\'s: {error}'
        ) from None
    if not agrees:
        raise InputError(
            f'the teacher "{name}" has another tokenizer than the model, so its logprobs would be of other tokens. '
            'Choose a teacher of the same family, or use loss = "sft", which works with any.'
        )
