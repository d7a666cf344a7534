"""This module translates the spellings of Prime Intellect's Hosted Training files into ours, before validation."""

from typing import Any

from rl_core.config.foreign.tables import TomlTable, lacking, move_negated, pop, put
from rl_core.config.keys import flatten
from rl_core.errors import InputError

RENAMED = {
    "max_async_level": "max_staleness",
    "lora_alpha": "lora.alpha",
    "env_files": "env_file",
    "buffer.seed": "seed",
    "sampling.seed": "seed",
    "checkpoints.keep_cloud": "checkpoints.keep_last",
}
IGNORED = (
    "oversampling_factor",
    "max_inflight_rollouts",
    "trajectory_strategy",
    "cluster_name",
    "infrastructure",
    "tailscale",
    "teacher.client.skip_model_check",
)
# Training without these would be another experiment than the file describes.
REFUSED = (
    "checkpoint_id",
    "sampling.extra_body",
    "sampling.min_tokens",
    "sampling.reasoning_effort",
    "sampling.repetition_penalty",
    "sampling.temp_scheduler",
    "teacher.client.headers_from_env",
    "teacher.sampling.extra_body",
    "teacher.sampling.reasoning_effort",
)
# The other keys that only Hosted Training has.
TRANSLATED = ("val", "buffer.env_ratios", "eval.skip_first_step")
# Another tool's file expects a fixed learning rate and large batches, so it gets these where it states none.
LEARNING_RATE = 1e-5
BATCH_SETTINGS = {"batch_size": 128, "rollouts_per_example": 8}


def is_hosted(table: TomlTable) -> bool:
    """Tells whether a table, before it is translated, has a key that only Hosted Training has."""
    keys = flatten(table)
    prefixes = tuple(f"{name}." for name in (*RENAMED, *IGNORED, *TRANSLATED))
    return table.get("loss") == "rl" or any(f"{key}.".startswith(prefixes) for key in keys)


def translate(table: TomlTable, earlier_envs: list[TomlTable]) -> list[str]:
    """Rewrites one source in place, and returns notices. `earlier_envs` is the [[env]] list of the sources before."""
    for key in REFUSED:
        if pop(table, key) is not None:
            raise lacking(key)
    for hosted_key, our_key in RENAMED.items():
        put(table, our_key, pop(table, hosted_key), hosted_key)
    move_negated(table, table, "eval.skip_first_step", "eval.eval_base_model")
    _translate_loss(table)

    envs = earlier_envs
    if isinstance(table.get("env"), list):
        envs = [env for env in table["env"] if isinstance(env, dict)]
    _translate_ratios(table, len(envs))
    _translate_val(table, envs)

    notices = []
    for key in IGNORED:
        if pop(table, key) is not None:
            notices.append(f'"{key}" is a Hosted Training setting that has no meaning here, and is ignored.')
    return notices


def _translate_loss(table: TomlTable) -> None:
    """Turns `loss = "NAME"` into a [loss] table."""
    loss = table.get("loss")
    if isinstance(loss, str):
        table["loss"] = {"name": "grpo" if loss == "rl" else loss}


def _translate_ratios(table: TomlTable, env_count: int) -> None:
    """Turns `buffer.env_ratios`, and an environment's `ratio`, into each environment's `weight`."""
    ratios = pop(table, "buffer.env_ratios")
    if ratios is not None and (not isinstance(ratios, list) or len(ratios) != env_count):
        raise InputError(
            f"buffer.env_ratios must be a list with one number for each of the {env_count} [[env]] entries."
        )
    if ratios and "env" not in table:  # the ratios are for the entries of an earlier source
        table["env"] = {str(index): {} for index in range(env_count)}
    for index, env in _env_entries(table).items():
        if not isinstance(env, dict):
            continue
        put(env, "weight", env.pop("ratio", None), "ratio")
        if ratios and index.isdecimal() and int(index) < env_count:
            put(env, "weight", ratios[int(index)], "buffer.env_ratios")


def _env_entries(table: TomlTable) -> dict[str, Any]:
    """Returns the [[env]] entries by index. A file lists them, and a flag such as --env.0.id numbers them."""
    entries = table.get("env")
    if isinstance(entries, dict):
        return {str(index): env for index, env in entries.items()}
    if isinstance(entries, list):
        return {str(index): env for index, env in enumerate(entries)}
    return {}


def _translate_val(table: TomlTable, envs: list[TomlTable]) -> None:
    """Turns [val], which is an eval of the training environments on a schedule of its own, into [eval]."""
    if not isinstance(table.get("val"), dict):
        return
    val = table.pop("val")
    if not isinstance(table.get("eval"), dict):
        table.setdefault("eval", val)
        return

    training_envs = [_without_weight(env) for env in envs]
    eval_envs = table["eval"].setdefault("env", list(training_envs))
    if isinstance(eval_envs, list):
        for env in training_envs:
            label = env.get("name", env.get("id"))
            eval_envs.append({**env, "name": f"{label}-val", **val})


def _without_weight(env: TomlTable) -> TomlTable:
    return {key: value for key, value in env.items() if key != "weight"}
