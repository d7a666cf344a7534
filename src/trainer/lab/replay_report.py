"""Loads the step and the losses that `rl loss replay` names, and prints how they compare."""

import sys
import tomllib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from math import isclose
from pathlib import Path
from typing import Any

import msgspec

from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.plugins import PluginSource
from rl_core.run import history
from rl_core.run.folder import RunFolder
from trainer.lab.loss_names import parse_loss
from trainer.lab.replay import cosine, most_different, replay
from trainer.lab.requests import TRAINED, ReplayRequest
from trainer.losses.objective import Objective
from trainer.token_batch import TokenBatch


class RecordedStep:
    """One step of a run. It builds losses as that run would have, and says where a replay departs from the record."""

    def __init__(self, folder: RunFolder, step: int | None) -> None:
        if not folder.is_run:
            raise InputError(f"{folder.path} is not a run folder: it has no run.json.")
        self._folder = folder
        self.config = Config.model_validate(tomllib.loads(folder.config.read_text(encoding="utf-8")))
        self.tokens = TokenBatch.load(folder.tokens, step)

    def objective(self, loss: str) -> Objective:
        """Returns the objective that the run would have had with this loss, and its other [loss] settings unchanged."""
        name, args = parse_loss(loss)
        source = self._trained_source() if name == TRAINED else PluginSource.find("loss", name)
        if name in (TRAINED, self.config.loss.name):
            args = self.config.loss.args | args
        settings = self.config.loss.model_copy(update={"args": args})
        return Objective(source.load(source.read()), settings, self.config.sampling.max_tokens)

    def compare_with_log(self, replayed_loss: float) -> list[str]:
        """Returns a warning if the run logged another value for the step's own loss."""
        warnings = []
        for row in history.steps(self._folder):
            if row["step"] != self.tokens.step or row["loss"] is None:
                continue
            if not isclose(row["loss"], replayed_loss, rel_tol=1e-3, abs_tol=1e-6):
                warnings.append(
                    f"the run logged {row['loss']:.6g}. "
                    "The loss keeps state or is random, or a file that it imports has changed."
                )
        return warnings

    def compare_advantages(self, objective: Objective) -> list[str]:
        """Returns a warning if the objective would train on other advantages than those that were recorded."""
        if self.config.advantage.name:  # the config then chooses them, whatever the loss declares
            return []
        try:
            recorded = self.objective(TRAINED).declared.advantage
        except InputError:  # the run's own loss may no longer load
            return []
        wanted = objective.declared.advantage
        if wanted == recorded:
            return []
        return [f'it would train on "{wanted}" advantages, but "{recorded}" ones were recorded.']

    def _trained_source(self) -> PluginSource:
        """Returns the run's copy of the loss's file, as it was in this step."""
        _, _, function_name = self.config.loss.name.rpartition(":")
        source = PluginSource("loss", self._folder.source_at("loss", self.tokens.step), function_name)
        with suppress(InputError):  # the original's neighbours may be gone, and are not always needed
            original = PluginSource.find("loss", self.config.loss.name)
            source = replace(source, package=original.package)
            sys.path.append(str(original.path.parent))
        return source


def report_replay(request: ReplayRequest) -> None:
    if len(request.losses) > 2:
        raise InputError("name one or two losses.")
    step = RecordedStep(RunFolder(Path(request.run)), request.step)
    objectives = [step.objective(name) for name in request.losses]
    replays = [replay(step.tokens, objective) for objective in objectives]

    losses = []
    for name, objective, result in zip(request.losses, objectives, replays, strict=True):
        departures = step.compare_with_log(result.loss) if name == TRAINED else step.compare_advantages(objective)
        losses.append(
            {
                "name": name,
                "loss": result.loss,
                "clipped": result.metrics.get("clipped"),
                "warnings": result.warnings + departures,
                "metrics": result.metrics,
                "gradient_norm": result.gradient.norm().item(),
            }
        )
    report: dict[str, Any] = {"step": step.tokens.step, "losses": losses}
    if len(replays) == 2:
        report["cosine"] = cosine(*replays)
        report["tokens"] = _with_text(most_different(step.tokens, *replays), step.config.model)
    print(msgspec.json.encode(report).decode() if request.as_json else _format_report(report))


def _with_text(tokens: list[dict[str, Any]], model: str) -> list[dict[str, Any]]:
    """Adds to each token its text, and the text before it."""
    decode = _decoder_of(model)
    return [token | {"before": decode(token["ids"][:-1]), "text": decode(token["ids"][-1:])} for token in tokens]


def _decoder_of(model: str) -> Callable[[list[int]], str]:
    from transformers import AutoTokenizer  # late: only a comparison of two losses needs it

    path = Path(model).expanduser().as_posix()
    try:
        return AutoTokenizer.from_pretrained(path, local_files_only=True, trust_remote_code=False).decode
    except (OSError, ValueError):
        warning = f'the tokenizer of "{model}" is not on this machine, so tokens are shown as ids.'
        print(f"warning: {warning}", file=sys.stderr)
        return str


def _format_report(report: dict[str, Any]) -> str:
    lines = [f"step {report['step']}"]
    name_width = max(len(loss["name"]) for loss in report["losses"])
    for loss in report["losses"]:
        figures = {"loss": loss["loss"], "token gradient's norm": loss["gradient_norm"]} | loss["metrics"]
        listed = "  ".join(f"{name} {value:.6g}" for name, value in figures.items())
        lines.append(f"{loss['name']:{name_width}}  {listed}")
        lines += [f"  warning: {text}" for text in loss["warnings"]]
    if "cosine" in report:
        value = "none, since one is 0" if report["cosine"] is None else f"{report['cosine']:.4f}"
        lines.append(f"\ncosine between the token gradients: {value}")
    if report.get("tokens"):
        lines.append(f"\n{'rollout':>7}{'advantage':>11}{'ratio':>8}{'first':>12}{'second':>12}  token, after its text")
        lines += [_format_token(token) for token in report["tokens"]]
    return "\n".join(lines)


def _format_token(token: dict[str, Any]) -> str:
    first, second = token["gradients"]
    numbers = f"{token['rollout']:7}{token['advantage']:11.3f}{token['ratio']:8.3f}{first:12.3g}{second:12.3g}"
    return f"{numbers}  {token['before']!r} -> {token['text']!r}"
