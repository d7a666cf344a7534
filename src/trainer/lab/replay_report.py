"""Replays the losses and the advantages that `rl loss replay` names, and prints how they compare."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from rl_core.errors import InputError
from rl_core.run.folder import RunFolder
from trainer.lab.recorded_step import RecordedStep
from trainer.lab.replay import cosine, most_different, replay
from trainer.lab.requests import TRAINED, ReplayRequest


def report_replay(request: ReplayRequest) -> None:
    if len(request.losses) > 2 or len(request.advantages) > 2:
        raise InputError("name one or two losses, and one or two advantages.")
    step = RecordedStep(RunFolder(Path(request.run)), request.step)
    pairs = [(request.losses[0], request.advantages[0])]
    if len(request.losses) == 2 or len(request.advantages) == 2:  # what is named once stands for both
        pairs.append((request.losses[-1], request.advantages[-1]))

    replays, losses = [], []
    for loss, advantage in pairs:
        tokens = step.tokens_with(advantage)
        objectives = step.objectives(loss, tokens)
        result = replay(tokens, objectives)
        departures = []
        if advantage == TRAINED:
            departures = step.compare_with_log(result.loss) if loss == TRAINED else step.compare_advantages(objectives)
        replays.append(result)
        losses.append(
            {
                "name": loss if advantage == TRAINED else f"{loss} with {advantage}",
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
