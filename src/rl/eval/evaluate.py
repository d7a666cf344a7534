"""Evaluates each model of a request in turn, on the same examples."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl.console import RunConsole
from rl.doctor.findings import enforce
from rl.doctor.machine import check_machine
from rl.doctor.preflight import prepare_interpreters
from rl.eval.endpoints import EvalTarget, find_target
from rl.eval.request import EvalRequest, config_for_eval
from rl.launch.evaluation import evaluate_model
from rl.models.bases import base_name
from rl.models.find_weights import StoredAdapter, as_adapter, find_weights, inherited_split_rule
from rl.planning.devices import find_machine
from rl_core.config import Config
from rl_core.config.load import apply_env_files, with_secrets
from rl_core.errors import InputError
from rl_core.launch import EvalTask
from rl_core.run.folder import RunFolder, new_folder


@dataclass
class Candidate:
    """One model to evaluate."""

    name: str  # as the user wrote it
    target: EvalTarget
    weights: Path | None  # None for a model behind an endpoint
    adapter: StoredAdapter | None

    def model_to_serve(self) -> str:
        """Returns the value of the config's `model`: an adapter's base, a run's weights, or the name itself."""
        if self.adapter:
            return base_name(self.adapter)
        if self.weights and RunFolder(Path(self.target.model).expanduser()).is_run:
            return str(self.weights)
        return self.target.model


def evaluate_models(
    config: Config, request: EvalRequest, progress_on_stderr: bool = False
) -> tuple[list[dict[str, Any]], Path]:
    """Returns a report for each model and environment, and the folder that holds their rollouts and logs."""
    if config.is_sft:
        raise InputError("this config has no [[env]] to evaluate on. Name one, as in: rl eval ENV -m MODEL")
    apply_env_files(config.env_file)
    config = with_secrets(config)
    prepare_interpreters(config, RunConsole(stderr=progress_on_stderr).say)
    config = config_for_eval(config, request)
    candidates = _find_candidates(config, request, RunConsole(stderr=progress_on_stderr))
    root = Path(request.output_dir).expanduser() if request.output_dir else new_folder(config, "eval-")

    all_weights = [candidate.weights for candidate in candidates]
    reports = []
    for number, candidate in enumerate(candidates, 1):
        folder = root / str(number) if len(candidates) > 1 else root
        model_config = config.model_copy(update={"model": candidate.model_to_serve(), "output_dir": str(folder)})
        # A model that comes from no run is scored on the same rows as those that do.
        split_rule = inherited_split_rule([candidate.weights, *all_weights])
        task = EvalTask(request.split, endpoint=candidate.target.url, api_key_var=candidate.target.api_key_var)
        console = RunConsole(stderr=progress_on_stderr)
        for report in evaluate_model(model_config, candidate.adapter, task, split_rule, console):
            reports.append({"model": candidate.name} | report)
    return reports, root


def _find_candidates(config: Config, request: EvalRequest, console: RunConsole) -> list[Candidate]:
    """Finds every model before the first is evaluated, so that a wrong name does not show only after a long wait."""
    names = request.models or (config.start_from or config.model,)
    targets = [find_target(name, request.base_url, request.api_key_var) for name in names]
    if not all(target.url for target in targets):  # before any download
        enforce(check_machine(config, find_machine(), "inference"), console.warn)

    return [_candidate(name, target) for name, target in zip(names, targets, strict=True)]


def find_local_candidate(name: str, config: Config, console: RunConsole) -> Candidate:
    enforce(check_machine(config, find_machine(), "inference"), console.warn)
    return _candidate(name, EvalTarget(name))


def _candidate(name: str, target: EvalTarget) -> Candidate:
    weights = None if target.url else find_weights(target.model)
    return Candidate(name, target, weights, as_adapter(weights) if weights else None)
