"""Builds verifiers' config for a taskset, so that it runs on this machine with the model under training.

verifiers' own defaults are a runtime and an endpoint in the cloud.
"""

from typing import Any

from verifiers.v1.configs.agent import AgentConfig
from verifiers.v1.utils import loaders
from verifiers.v1.utils.generic import deep_merge

from orchestrator.worker.protocol import Json
from rl_core.errors import InputError, suggest

CHAT_HARNESS_ID = "tercet_chat"  # of harness.py
REPLACED_HARNESS_IDS = ("bash", "null")


def build_config(taskset_id: str, args: Json, client_settings: Json) -> Any:
    """Returns verifiers' config. `args` are the taskset's settings, and their table `env` holds verifiers' own."""
    taskset_args = dict(args)
    user_settings = taskset_args.pop("env", {})
    _check_args(taskset_id, taskset_args)

    our_settings: Json = {"taskset": taskset_args | {"id": taskset_id}}
    for role, agent in _default_agents(taskset_id, user_settings).items():
        agent_settings: Json = {"client": client_settings | {"type": "eval"}}
        if agent.runtime.type != "docker" and not _user_chose_runtime(user_settings, role):
            agent_settings["runtime"] = {"type": "subprocess"}
        harness_id = agent.harness.id if agent.harness else loaders.default_harness_id(taskset_id)
        if harness_id in REPLACED_HARNESS_IDS:
            agent_settings["harness"] = {"id": CHAT_HARNESS_ID}
        our_settings[role] = agent_settings

    config = loaders.resolve_env_config(deep_merge(our_settings, user_settings))  # the user's settings win
    _refuse_unconfined_code(config, user_settings)
    return config


def _check_args(taskset_id: str, taskset_args: Json) -> None:
    known = loaders.taskset_config_type(taskset_id).model_fields.keys() - {"id"}
    for name in taskset_args:
        if name not in known:
            raise InputError(f'it has no argument "{name}". {suggest(name, known)}')


def _default_agents(taskset_id: str, user_settings: Json) -> dict[str, Any]:
    """Returns the default config of each of the episode's agents, by its role."""
    fields = loaders.env_config_type(taskset_id, user_settings.get("id", "")).model_fields
    return {role: field.default for role, field in fields.items() if isinstance(field.default, AgentConfig)}


def _user_chose_runtime(user_settings: Json, role: str) -> bool:
    return "runtime" in user_settings.get(role, {})


def _refuse_unconfined_code(config: Any, user_settings: Json) -> None:
    """Raises if the model's code would run outside a container, although the user has not asked for that."""
    for role, harness in config.agent_harnesses().items():
        if getattr(config, role).runtime.type != "subprocess" or _user_chose_runtime(user_settings, role):
            continue
        if loaders.harness_class(harness.id).EXECUTES_CODE:
            raise InputError(
                f'its harness "{harness.id}" runs the model\'s code. Choose where, by adding to its args: '
                f'env.{role}.runtime.type = "docker", or "subprocess" to run it unconfined on this machine.'
            )
