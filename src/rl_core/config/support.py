"""Valid settings that will not do what a reader expects. Each function maps a key to what the user is told."""

from rl_core.config.schema import Buffer, Config, Lora
from rl_core.errors import InputError
from rl_core.plugins import PluginSource


def unavailable(config: Config) -> dict[str, str]:
    """Functions that are not there. The run is refused."""
    found = {}
    for kind, name in (("loss", config.loss.name), ("advantage", config.advantage.name)):
        if name and (":" not in name or ".py:" in name):  # finding a module would run its package
            try:
                PluginSource.find(kind, name)  # type: ignore[arg-type]
            except InputError as error:
                found[f"{kind}.name"] = f"{kind}.name: {error}"
    return found


def cautions(config: Config) -> dict[str, str]:
    found = {}
    if config.buffer and not config.buffer.filters and config.buffer != Buffer():
        found["buffer"] = "[buffer] has no effect without online_difficulty_filtering = true or a threshold."
    if any("\\n" in stop for stop in config.sampling.stop):
        found["sampling.stop"] = """sampling.stop holds a backslash and an n. For a new line, write '["\\n"]'."""
    if not config.lora.enabled and config.lora != Lora(enabled=False):
        found["lora.enabled"] = "the other keys of [lora] have no effect with enabled = false."
    elif config.lora.dropout and not config.is_sft:
        found["lora.dropout"] = (
            "lora.dropout applies in the trainer but not in the sampler, so it adds noise to the importance ratio "
            "and to mismatch_kl. 0 is usual in RL."
        )
    if config.sampling.max_tokens >= config.max_seq_len and "max_tokens" in config.sampling.model_fields_set:
        found["sampling.max_tokens"] = (
            f"sampling.max_tokens = {config.sampling.max_tokens} cannot be reached: prompt and completion "
            f"together stop at max_seq_len = {config.max_seq_len}."
        )
    return found
