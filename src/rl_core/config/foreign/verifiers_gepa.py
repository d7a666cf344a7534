"""This module translates the files of verifiers' own GEPA command: the classic ones, and those for tasksets."""

import copy
from pathlib import Path
from typing import Any

from rl_core.config.foreign.tables import TomlTable, move, peek, pop, put
from rl_core.config.sources import read_file

RENAMED = {
    "api_base_url": "gepa.client.base_url",
    "api_key_var": "gepa.client.api_key_var",
    "client": "gepa.client",
    "reflection_client": "gepa.reflection_client",
    "reflection_model": "gepa.reflection_model",
    "num_train": "gepa.num_train",
    "num_val": "gepa.num_val",
    "max_total_rollouts": "gepa.max_calls",
    "reflection_minibatch_size": "gepa.minibatch_size",
    "gepa.seed": "seed",
    "run.name": "name",
    "sampling.max_completion_tokens": "sampling.max_tokens",
}
IGNORED = (
    *("max_concurrent", "gepa.max_concurrent", "gepa.perfect_score", "gepa.state_columns", "reflection_columns"),
    *("env_dir_path", "run_dir", "save_results", "verbose", "tui", "shuffle"),
)


def translate(file: TomlTable, folder: Path) -> tuple[TomlTable, list[str]]:
    """Returns the file in our spelling, and the keys that are ignored. One of our own files stays as it is."""
    table = copy.deepcopy(file)
    move(table, table, RENAMED)
    if peek(table, "sampling.temperature") == 0:  # which is the default here
        pop(table, "sampling.temperature")
    if endpoints := pop(table, "endpoints_path"):
        _look_up_endpoints(table, folder / str(endpoints))

    envs = table.get("env")
    if isinstance(envs, dict) and ("env_id" in envs or "taskset" in envs or "id" in envs):
        envs = table["env"] = [envs]
    first_prompt = pop(table, "initial_prompt")
    for env in envs if isinstance(envs, list) else []:
        if isinstance(env, dict):
            move(env, env, {"env_id": "id", "env_args": "args", "taskset.id": "id", "taskset": "args"})
            move(env, env, {"agent": "args.env.agent"})
            put(env, "system_prompt", first_prompt, "initial_prompt")
    return table, [key for key in IGNORED if pop(table, key) is not None]


def _look_up_endpoints(table: TomlTable, path: Path) -> None:
    """verifiers' registry lists [[endpoint]] tables, each with an id, a model, a URL and the variable of its key."""
    entries: Any = read_file(path).table.get("endpoint", [])
    for model_key, client_key in (("model", "gepa.client"), ("gepa.reflection_model", "gepa.reflection_client")):
        for entry in entries:
            if peek(table, model_key) != entry.get("endpoint_id") or peek(table, client_key):
                continue
            put(table, model_key, entry.get("model", pop(table, model_key)), "endpoints_path")
            put(table, f"{client_key}.base_url", entry.get("url") or entry.get("api_base_url"), "endpoints_path")
            put(table, f"{client_key}.api_key_var", entry.get("key") or entry.get("api_key_var"), "endpoints_path")
