"""This module translates prime-rl's files for RL and SFT. A key that it does not know is refused by name."""

import copy
from typing import Any

from rl_core.config.algorithms import HAVE_NO_ADVANTAGE
from rl_core.config.foreign import prime_rl_keys as keys
from rl_core.config.foreign.tables import (
    TomlTable,
    is_under,
    lacking,
    move,
    move_negated,
    peek,
    pop,
    put,
    remaining_keys,
)
from rl_core.errors import InputError

MAX_STALENESS = 2  # prime-rl samples one step ahead. Its own limit only drops the rollouts that have taken long
MAX_REFILLS = 1024  # it has no limit
ONLY_GROUPS_WITH_SIGNAL = {"gates": {"zero_advantage": {"type": "advantage_range"}}}
PLAIN_AGENT = {"agent.harness.id": "null", "agent.runtime.type": "subprocess"}  # an environment's defaults here


def is_ours(table: TomlTable) -> bool:
    return isinstance(table.get("model"), str) or "env" in table


def is_prime_rl(table: TomlTable) -> bool:
    if is_ours(table):  # perhaps with a wrong key
        return False
    return isinstance(table.get("model"), dict) or any(peek(table, key) is not None for key in keys.TELLTALE)


def translate(file: TomlTable) -> tuple[TomlTable, list[str]]:
    """Returns what the file states, in our spelling, and the keys that are ignored."""
    theirs = copy.deepcopy(file)
    ours: TomlTable = {}
    _translate_switches(theirs, ours)
    move(theirs, ours, keys.RENAMED)
    for prefix in ("", "trainer."):
        _translate_trainer(theirs, ours, prefix)
    _translate_algorithm(theirs, ours)
    _translate_training_sources(theirs, ours)
    _translate_eval(theirs, ours)
    _translate_subsets(theirs, ours)

    ignored = []
    if "data" in file and pop(theirs, "eval"):
        ignored.append("eval (SFT samples no rollouts here: run `rl eval` afterwards)")
    for key in remaining_keys(theirs):
        if is_under(key.removeprefix("trainer.").removeprefix("orchestrator."), keys.MACHINERY):
            ignored.append(key)
        elif key not in keys.ALWAYS_ON:
            raise _refusal(key, peek(theirs, key))
    return ours, ignored


def notice(translated: TomlTable, ignored: list[str]) -> str:
    text = "is prime-rl's, so it has prime-rl's defaults. `rl config` prints the result."
    if "sft" in translated:
        text += " A batch counts examples here, and not packed rows."
    if ignored:
        text += f" These keys are ignored: {', '.join(ignored)}."
    return text


def defaults(stated: TomlTable) -> TomlTable:
    """Returns prime-rl's values for what the sources leave out. `stated` is all of them, merged and in our spelling."""
    is_sft = "sft" in stated
    max_seq_len = stated.get("max_seq_len", 128 if is_sft else 2048)
    table: TomlTable = {
        "max_seq_len": max_seq_len,
        "batch_size": 128,
        "learning_rate": 1e-6,
        "optimizer": {"weight_decay": 0.01},
        "lora": {"r": 16} if peek(stated, "lora.enabled") else {"enabled": False},
    }
    if peek(stated, "checkpoints.interval"):
        table["checkpoints"] = {"keep_last": -1}
    if is_sft:
        return table | {"sft": {"validation_examples": 0}}

    if "rollouts_per_example" not in stated and peek(stated, "loss.name") not in HAVE_NO_ADVANTAGE:
        raise InputError(
            "orchestrator.group_size is missing, which prime-rl takes as 1. Every advantage would then be 0, "
            "there as here. Add it, or: --rollouts-per-example 8"
        )
    no_cap = {"max_tokens": max_seq_len - 1} if isinstance(max_seq_len, int) else {}
    table |= {"rollouts_per_example": 1, "sampling": no_cap, "loss": {"name": "ipo"}}
    if "eval" in stated:
        table["eval"] = {"interval": 100, "num_examples": -1, "sampling": no_cap | {"temperature": 1.0}}
    return table


def _translate_switches(theirs: TomlTable, ours: TomlTable) -> None:
    """Reads the tables that mean something by their mere presence."""
    if any(peek(theirs, key) is not None for key in ("model.lora", "trainer.model.lora")):
        ours["lora"] = {"enabled": True}
    for table in ("wandb", "monitors.wandb"):
        if peek(theirs, table) is not None:
            ours.setdefault("wandb", {})
            _drop_if_empty(theirs, table)
            move(theirs, ours, {f"{table}.{name}": f"wandb.{name}" for name in ("project", "name", "entity")})
    if "slurm" in theirs:
        trainer_gpus = peek(theirs, "deployment.num_train_gpus") or peek(theirs, "deployment.num_gpus") or 1
        inference_gpus = peek(theirs, "deployment.num_infer_gpus") or (0 if "data" in theirs else 1)
        if peek(theirs, "deployment.type") == "multi_node":
            ours["slurm"] = {"gpus": pop(theirs, "deployment.gpus_per_node") or 8}
        elif isinstance(trainer_gpus, int) and isinstance(inference_gpus, int):
            ours["slurm"] = {"gpus": trainer_gpus + inference_gpus}
        _drop_if_empty(theirs, "slurm")
    limit = pop(theirs, "orchestrator.max_off_policy_steps")
    if limit is not None and "max_async_level" not in theirs:
        ours["max_staleness"] = min(limit, MAX_STALENESS) if isinstance(limit, int) else limit


def _translate_trainer(theirs: TomlTable, ours: TomlTable, prefix: str) -> None:
    _drop_if_empty(theirs, f"{prefix}model.lora")
    move(theirs, ours, {prefix + key: our_key for key, our_key in keys.TRAINER.items()})
    first, second = pop(theirs, f"{prefix}optim.betas1"), pop(theirs, f"{prefix}optim.betas2")
    if first is not None or second is not None:
        betas = [0.9 if first is None else first, 0.999 if second is None else second]
        put(ours, "optimizer.betas", betas, f"{prefix}optim.betas1")
    for key, value in keys.AS_HERE.items():
        if peek(theirs, prefix + key) == value:
            pop(theirs, prefix + key)


def _translate_algorithm(theirs: TomlTable, ours: TomlTable) -> None:
    if peek(theirs, "trainer.loss") is not None:
        _translate_rl_loss(theirs, ours)
    for table in ("orchestrator.algo", "orchestrator.train.algo"):
        name = peek(theirs, f"{table}.type")
        if name not in ("grpo", "max_rl", "opd", "opsd", "sft"):
            continue
        pop(theirs, f"{table}.type")
        if name == "max_rl":
            ours["advantage"] = {"name": name}
        elif name != "grpo":
            put(ours, "loss.name", name, f"{table}.type")
        for teacher in (f"{table}.teacher", f"{table}.sampling.source"):
            renamed = {"name": "model", "base_url": "client.base_url", "api_key_var": "client.api_key_var"}
            move(theirs, ours, {f"{teacher}.{key}": f"teacher.{our_key}" for key, our_key in renamed.items()})


def _translate_rl_loss(theirs: TomlTable, ours: TomlTable) -> None:
    """The type "default" was DPPO, and is now IPO. The table's other keys tell which of them the file means."""
    stated = peek(theirs, "trainer.loss.type")
    if stated not in (None, "default", "ipo", "dppo"):
        return
    has_dppo_keys = any(key.startswith("trainer.loss.dppo_") for key in remaining_keys(theirs))
    name = "dppo" if stated == "dppo" or has_dppo_keys else "ipo"
    _drop_if_empty(theirs, "trainer.loss")
    pop(theirs, "trainer.loss.type")
    if name == "dppo":
        low, high = ((peek(theirs, "trainer.loss") or {}).get(f"dppo_mask_{side}", 0.2) for side in ("low", "high"))
        if low != high:
            raise lacking("trainer.loss.dppo_mask_low", "Give it the value of dppo_mask_high.")
        ours["advantage"] = {"name": "mean"}
    ours["loss"] = {"name": name}
    move(theirs, ours, {f"trainer.loss.{key}": f"loss.args.{arg}" for key, arg in keys.LOSS_ARGS[name].items()})


def _translate_training_sources(theirs: TomlTable, ours: TomlTable) -> None:
    for table in ("orchestrator.train", "orchestrator"):  # older files have no [orchestrator.train]
        _move_sampling(theirs, ours, table, "sampling")
        sources = _pop_sources(theirs, table)
        if sources and all(source.get("curriculum") == ONLY_GROUPS_WITH_SIGNAL for source in sources.values()):
            ours["buffer"] = {"max_refills": MAX_REFILLS}
            for source in sources.values():
                del source["curriculum"]
        for place, source in sources.items():
            ours.setdefault("env", []).append(_environment(source, place, {"ratio": "weight"}))


def _translate_eval(theirs: TomlTable, ours: TomlTable) -> None:
    table = "orchestrator.eval"
    if peek(theirs, table) is None:
        return
    ours["eval"] = {}
    _drop_if_empty(theirs, table)
    move(theirs, ours, {f"{table}.{key}": f"eval.{our_key}" for key, our_key in keys.EVAL.items()})
    _move_sampling(theirs, ours, table, "eval.sampling")
    move_negated(theirs, ours, f"{table}.skip_first_step", "eval.eval_base_model")
    for place, source in _pop_sources(theirs, table).items():
        ours["eval"].setdefault("env", []).append(_environment(source, place, keys.EVAL))


def _translate_subsets(theirs: TomlTable, ours: TomlTable) -> None:
    for key, our_key in (("data.subsets", "sft.subset"), ("data.splits", "sft.split")):
        names = peek(theirs, key)
        if isinstance(names, list) and len(names) == 1:
            put(ours, our_key, pop(theirs, key)[0], key)


def _move_sampling(theirs: TomlTable, ours: TomlTable, table: str, our_table: str) -> None:
    renamed = {f"{table}.sampling.{key}": f"{our_table}.{our_key}" for key, our_key in keys.SAMPLING.items()}
    renamed[f"{table}.sampling.extra_body.chat_template_kwargs.enable_thinking"] = f"{our_table}.enable_thinking"
    move(theirs, ours, renamed)


def _pop_sources(theirs: TomlTable, table: str) -> dict[str, TomlTable]:
    """Returns the table's environments by their dotted keys."""
    sources: dict[str, TomlTable] = {}
    for key in (f"{table}.source", f"{table}.env"):
        entries = pop(theirs, key) or []
        if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
            raise InputError(f'"{key}" is a list of tables. Write [[{key}]].')
        sources |= {f"{key}.{index}": entry for index, entry in enumerate(entries)}
    return sources


def _environment(source: TomlTable, place: str, renamed: dict[str, str]) -> TomlTable:
    """Returns an [[env]] entry. A taskset's settings become its args, and verifiers' own go under `args.env`."""
    env: TomlTable = {}
    move(source, env, {"name": "name", "id": "id", "args": "args"} | renamed)
    settings = pop(source, "env") or {}
    if not isinstance(settings, dict):
        raise InputError(f'"{place}.env" must be a table.')
    settings |= {name: source.pop(name) for name in ["taskset"] if name in source}
    move(settings, env, {"taskset.id": "id", "taskset.system_prompt": "system_prompt_file", "taskset": "args"})
    for key, value in PLAIN_AGENT.items():
        if peek(settings, key) == value:
            pop(settings, key)
    put(env, "args.env", settings or None, f"{place}.env")

    for key in remaining_keys(source, f"{place}."):
        if not is_under(key, keys.MACHINERY):
            raise _refusal(key, None)
    if env.get("id") in keys.HUB_ENVIRONMENTS:
        env = {"name": env["id"]} | env | {"id": f"primeintellect/{env['id']}"}
    return env


def _drop_if_empty(theirs: TomlTable, key: str) -> None:
    if peek(theirs, key) == {}:
        pop(theirs, key)


def _refusal(key: str, value: Any) -> InputError:
    hints = [hint for pattern, hint in keys.HINTS.items() if is_under(key, (pattern,))]
    if hints:
        return lacking(f"{key} = {value}" if key.endswith(".type") and value else key, hints[0])
    return InputError(
        f'Tercet does not have prime-rl\'s "{key}", which may change training. Remove it, or correct its spelling. '
        "Tercet's own keys go in flags, or in a second file."
    )
