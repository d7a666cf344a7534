"""Serves one model without training it, for an orchestrator's program such as that of `rl eval`."""

from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from rl.console import RunConsole
from rl.doctor.preflight import check_inference, check_placement
from rl.launch.start_services import Assignment, run_services
from rl.launch.summary import shown
from rl.models.bases import check_base
from rl.models.find_weights import StoredAdapter
from rl.models.model_info import ModelInfo, fetch_model
from rl.models.setups import say_setup, trained_setup, with_chat_template, with_setup
from rl.planning.devices import find_machine
from rl.planning.placement import NO_SERVICES, place
from rl_core.config import Config
from rl_core.launch import EvalTask
from rl_core.run import history, state
from rl_core.run.folder import RunFolder, SplitRule, claim
from rl_core.run.tasks import write_task

NO_MODEL = ModelInfo(Path(), 0, 0, 0, 1)  # an endpoint's model is not on this machine


def evaluate_model(
    config: Config, adapter: StoredAdapter | None, task: EvalTask, split_rule: SplitRule, console: RunConsole
) -> list[dict[str, Any]]:
    """Returns a report for each environment of the config's [eval]."""
    console.say(f"evaluating {adapter.folder if adapter else config.model}")
    folder = run_with_model("orchestrator.evals", config, adapter, task, split_rule, console)
    console.repeat_warnings()
    console.say(f"rollouts: {shown(folder.eval_rollouts)}")
    console.conclude()
    return [report | {"file": str(folder.path / report["file"])} for report in history.eval_reports(folder)]


def run_with_model(
    program: str,
    config: Config,
    adapter: StoredAdapter | None,
    task: EvalTask,
    split_rule: SplitRule,
    console: RunConsole,
    program_task: Struct | None = None,
) -> RunFolder:
    """Returns the folder in which the program has run."""
    if task.endpoint:
        model, placement = NO_MODEL, NO_SERVICES
    else:
        model = fetch_model(config.model, config.max_seq_len, to_train=False, with_code=config.trust_remote_code)
        trained = trained_setup(adapter.folder if adapter else None, config.model)
        model = with_chat_template(with_setup(model, config, trained), config, trained)
        say_setup(model, config, console.say)
        placement = place(config, find_machine(), model, "inference")
        check_inference(config, placement, model, console.say)
        check_placement(placement, console)
    if adapter:
        check_base(adapter, config.model, model.folder)
        config = config.model_copy(update={"lora": config.lora.model_copy(update={"r": adapter.rank})})

    with claim(config, split_rule) as folder:
        if adapter:
            task = replace(task, adapter=adapter.copy_for_serving(folder.weights, model.multimodal))
        write_task(folder, program_task or task)
        server_url = None if task.endpoint else config.inference.url
        with state.recording_outcome(folder):
            run_services(config, folder, model, placement, Assignment(program, server_url, eval_task=task), console)
    return folder
