"""Runs `rl gepa`: it serves the model as an eval does, and reports what the best prompt gains on unseen examples."""

from pathlib import Path

from rl.console import RunConsole
from rl.doctor.preflight import prepare_interpreters
from rl.eval.endpoints import EvalTarget, find_target
from rl.eval.evaluate import Candidate, find_local_candidate
from rl.launch.evaluation import run_with_model
from rl.launch.gains import paired_gain
from rl.launch.summary import shown
from rl.models.find_weights import inherited_split_rule
from rl_core.config import Config, Lora
from rl_core.config.algorithms import EndpointClient
from rl_core.config.gepa import Gepa
from rl_core.config.load import apply_env_files, with_secrets
from rl_core.errors import InputError, RunError
from rl_core.launch import EvalTask
from rl_core.run import history
from rl_core.run.folder import RunFolder, new_folder
from rl_core.run.tasks import PromptSearchTask


def search_prompt(config: Config, output_dir: str | None) -> None:
    if config.is_sft:
        raise InputError("this config has no [[env]] whose prompt to improve.")
    is_greedy = "temperature" not in config.sampling.model_fields_set
    apply_env_files(config.env_file)
    config = with_secrets(config)
    console = RunConsole()
    settings = config.gepa or Gepa()
    target = _target(config.start_from or config.model, settings.client)
    task = _task(settings, target, is_greedy)
    prepare_interpreters(config, console.say)
    candidate = Candidate(config.model, target, None, None)
    if not target.url:
        candidate = find_local_candidate(target.model, config, console)

    folder = RunFolder(Path(output_dir).expanduser() if output_dir else new_folder(config, "gepa-"))
    changes = {"model": candidate.model_to_serve(), "output_dir": str(folder.path), "lora": Lora()}
    config = config.model_copy(update=changes | {"eval": None, "wandb": None})
    eval_task = EvalTask(endpoint=target.url, api_key_var=target.api_key_var)
    split_rule = inherited_split_rule([candidate.weights])
    try:
        run_with_model("orchestrator.prompt_search", config, candidate.adapter, eval_task, split_rule, console, task)
    except RunError as error:
        if folder.best_prompt.exists():
            untested = f"The best prompt so far, which is untested, is in {shown(folder.best_prompt)}"
            error.follow_up = f"{error.follow_up}\n{untested}".strip()
        raise
    _report(folder, console)


def _target(name: str, client: EndpointClient | None) -> EvalTarget:
    if client:
        return find_target(name, client.base_url, client.api_key_var or "")
    return find_target(name, None, "")


def _task(settings: Gepa, model: EvalTarget, is_greedy: bool) -> PromptSearchTask:
    if not (settings.reflection_model or settings.reflection_client):
        return PromptSearchTask(is_greedy)
    reflector = _target(settings.reflection_model or model.model, settings.reflection_client)
    if not reflector.url and model.url:  # it is another model at the same endpoint
        reflector = EvalTarget(reflector.model, model.url, model.api_key_var)
    if not reflector.url and reflector.model != model.model:
        raise InputError(
            f'the reflection model "{reflector.model}" needs an endpoint. '
            "Give it a url in endpoints.toml, or set gepa.reflection_client.base_url."
        )
    return PromptSearchTask(is_greedy, reflector.model, reflector.url, reflector.api_key_var)


def _report(folder: RunFolder, console: RunConsole) -> None:
    console.repeat_warnings()
    records = history.evals(folder)
    before = {record.env: record for record in records if record.step == 0}
    after = [record for record in records if record.step == 1]
    if not after:
        console.conclude(["the search found no better prompt"])
        return
    prompt_file = shown(folder.best_prompt)
    console.say(f"the best prompt:\n{folder.best_prompt.read_text('utf-8').strip()}")
    console.say(f'to train with it, add to the [[env]]: system_prompt_file = "{prompt_file}"')
    for record in after:
        first = before[record.env]
        gain = None if first.flaw or record.flaw else paired_gain(folder, first, record)
        if gain is None:
            console.conclude([f'the two evals of "{record.env}" cannot be compared: {first.flaw or record.flaw}'])
            continue
        finding = "is better" if gain.least > 0 else "is worse" if gain.most < 0 else "changes nothing beyond noise"
        figures = (
            f'reward on {record.examples} examples of "{record.env}" that the search never saw: '
            f"{first.reward:.3f} before, {record.reward:.3f} after, "
            f"difference {gain.mean:+.3f} (95%: {gain.least:+.3f} to {gain.most:+.3f})"
        )
        console.conclude([f"the prompt {finding}", figures], is_good_news=gain.least > 0)
