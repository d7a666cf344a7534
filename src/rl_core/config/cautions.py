"""Some valid settings will not do what a user expects. Each function here maps such keys to a message."""

from rl_core.config.rollouts import Buffer
from rl_core.config.schema import Config
from rl_core.config.training import Lora
from rl_core.errors import InputError
from rl_core.plugins import PluginKind, PluginSource

WRECKING_RATE = 0.1


def missing_plugins(config: Config) -> dict[str, str]:
    """Returns a message for a loss, an advantage or an optimizer that cannot be found. Training is then refused."""
    messages = {}
    for key, (kind, name) in named_plugins(config).items():
        is_in_module = ":" in name and ".py:" not in name
        if is_in_module:  # finding a module would run its package
            continue
        try:
            PluginSource.find(kind, name)
        except InputError as error:
            messages[key] = f"{key}: {error}"
    return messages


def named_plugins(config: Config) -> dict[str, tuple[PluginKind, str]]:
    """Returns the kind and the name of each function that the config names, by its key."""
    plugins: dict[str, tuple[PluginKind, str]] = {"optimizer.name": ("optimizer", config.optimizer.name)}
    for choice in config.algorithms:
        plugins[f"{choice.key_prefix}loss.name"] = ("loss", choice.loss.name)
        if choice.advantage.name:
            plugins[f"{choice.key_prefix}advantage.name"] = ("advantage", choice.advantage.name)
    return plugins


def cautions(config: Config) -> dict[str, str]:
    """Returns a message for each setting that has no effect, or a surprising one. Training can go on."""
    messages = {}
    if config.buffer and not config.buffer.filters and config.buffer != Buffer():
        messages["buffer"] = "[buffer] has no effect without online_difficulty_filtering = true or a threshold."
    if config.optimizer.replayed_rates and config.learning_rate != "auto":
        messages["optimizer.replayed_rates"] = 'optimizer.replayed_rates has no effect unless learning_rate is "auto".'
    if config.learning_rate != "auto" and config.learning_rate > WRECKING_RATE and config.optimizer.name == "adamw":
        messages["learning_rate"] = f"learning_rate = {config.learning_rate:g} would wreck a model. 1e-4 is usual."
    if config.teacher and not config.uses_teacher:
        messages["teacher"] = "[teacher] has no effect, since this loss asks no teacher."
    if any("\\n" in stop for stop in config.sampling.stop):
        messages["sampling.stop"] = """sampling.stop holds a backslash and an n. For a new line, write '["\\n"]'."""
    if not config.lora.enabled and config.lora != Lora(enabled=False):
        messages["lora.enabled"] = "the other keys of [lora] have no effect with enabled = false."
    elif config.lora.dropout and not config.is_sft:
        messages["lora.dropout"] = (
            "lora.dropout applies in the trainer but not in the sampler, so it adds noise to the importance ratio "
            "and to mismatch_kl. 0 is usual in RL."
        )
    if config.sampling.max_tokens >= config.max_seq_len and "max_tokens" in config.sampling.model_fields_set:
        messages["sampling.max_tokens"] = (
            f"sampling.max_tokens = {config.sampling.max_tokens} cannot be reached: prompt and completion "
            f"together stop at max_seq_len = {config.max_seq_len}."
        )
    return messages
