"""Translates the spellings of Prime Intellect's Hosted Training files into ours, before validation."""

from typing import Any

from rl_core.errors import InputError

Table = dict[str, Any]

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
)
# Training without these would be another experiment than the file describes.
REFUSED = (
    "teacher",
    "checkpoint_id",
    "sampling.extra_body",
    "sampling.min_tokens",
    "sampling.reasoning_effort",
    "sampling.repetition_penalty",
    "sampling.temp_scheduler",
)


def translate(table: Table, earlier_envs: list[Table]) -> list[str]:
    """Rewrites one source in place, and returns notices. `earlier_envs` is the [[env]] list of the sources before."""
    for key in REFUSED:
        if _pop(table, key) is not None:
            raise InputError(f'"{key}" would change training, and Tercet does not have it. Remove it.')
    for theirs, ours in RENAMED.items():
        _put(table, ours, _pop(table, theirs), theirs)
    if (skip := _pop(table, "eval.skip_first_step")) is not None:
        _put(table, "eval.eval_base_model", not skip if isinstance(skip, bool) else skip, "eval.skip_first_step")
    if isinstance(loss := table.get("loss"), str):
        table["loss"] = {"name": "grpo" if loss == "rl" else loss}

    own = table.get("env")
    envs = [env for env in own if isinstance(env, dict)] if isinstance(own, list) else earlier_envs
    _translate_ratios(table, len(envs))
    _translate_val(table, envs)
    ignored = [key for key in IGNORED if _pop(table, key) is not None]
    return [f'"{key}" is a Hosted Training setting that has no meaning here, and is ignored.' for key in ignored]


def _translate_ratios(table: Table, count: int) -> None:
    ratios = _pop(table, "buffer.env_ratios")
    if ratios is not None and not (isinstance(ratios, list) and len(ratios) == count):
        raise InputError(f"buffer.env_ratios must be a list with one number for each of the {count} [[env]] entries.")
    if ratios and "env" not in table:
        table["env"] = {str(index): {} for index in range(count)}
    own = table.get("env")
    for index, env in own.items() if isinstance(own, dict) else enumerate(own if isinstance(own, list) else []):
        if isinstance(env, dict):
            _put(env, "weight", env.pop("ratio", None), "ratio")
            if ratios and str(index).isdecimal() and int(index) < count:
                _put(env, "weight", ratios[int(index)], "buffer.env_ratios")


def _translate_val(table: Table, envs: list[Table]) -> None:
    """[val] is an eval of the training environments, on a schedule of its own."""
    if not isinstance(table.get("val"), dict):
        return
    val = table.pop("val")
    if not isinstance(table.get("eval"), dict):
        table.setdefault("eval", val)
        return
    trained = [{key: value for key, value in env.items() if key != "weight"} for env in envs]
    listed = table["eval"].setdefault("env", trained)
    if isinstance(listed, list):
        listed += [{**env, "name": f"{env.get('name', env.get('id'))}-val", **val} for env in trained]


def _pop(table: Table, key: str) -> Any:
    section, _, name = key.rpartition(".")
    inner = table.get(section) if section else table
    if not isinstance(inner, dict) or name not in inner:
        return None
    value = inner.pop(name)
    if section and not inner:
        del table[section]
    return value


def _put(table: Table, key: str, value: Any, spelled: str) -> None:
    if value is None:
        return
    section, _, name = key.rpartition(".")
    inner = table.setdefault(section, {}) if section else table
    if isinstance(inner, dict) and inner.setdefault(name, value) != value:
        raise InputError(f'"{spelled}" means "{key}", but one is {value} and the other {inner[name]}. Keep one.')
