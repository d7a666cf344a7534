"""`rl export` and `rl download` write a run's weights. One takes a folder, and the other a job's id."""

from pathlib import Path
from typing import Any

import click

from rl.cli.options import NAME_OR_PATH, PATH, combined
from rl.jobs.run import Run
from rl_core.errors import InputError

export_options = combined(
    click.option("--output", type=PATH, metavar="DIR", help="A new or empty folder."),
    click.option("--push", metavar="NAME", help="Upload to this new or empty repository on the Hugging Face Hub."),
    click.option("--public", is_flag=True, help="Let everyone see that repository. Default: it is private."),
    click.option("--merge", is_flag=True, help="Merge the adapter into the base model."),
    click.option(
        "--step", metavar="N", help='A saved step, or "best" by eval. Default: final/, or else the newest checkpoint.'
    ),
    click.option(
        "--dtype",
        type=click.Choice(["float32", "bfloat16"]),
        help="The precision of a standalone model. Default: float32, which rounds nothing away.",
    ),
)


@click.command()
@click.argument("run", type=PATH)
@export_options
def export_command(run: Path, **options: Any) -> None:
    """Writes a run's adapter, or a standalone model. RUN is a run folder, or one of its checkpoints or adapters."""
    _export(run, **options)


@click.command()
@click.argument("job", metavar="ID", type=NAME_OR_PATH)
@export_options
def download_command(job: str, **options: Any) -> None:
    """Writes a run's adapter, or a standalone model. ID is a job's id, or a run folder."""
    _export(Run(job).path, **options)


def _export(run: Path, output: Path | None, push: str | None, public: bool, **options: Any) -> None:
    from rl.export.export import export, export_and_push  # late: completion need not wait for it

    if push is not None:
        export_and_push(run, output, push, public, **options)
    elif public:
        raise InputError("--public is for --push.")
    elif output:
        export(run, output, **options)
    else:
        raise InputError("say where the weights go: --output DIR, or --push NAME.")
