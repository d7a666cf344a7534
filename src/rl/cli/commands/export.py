"""`rl export` and `rl download` write a run's weights. One takes a folder, and the other a job's id."""

from pathlib import Path
from typing import Any

import click

from rl.cli.options import NAME_OR_PATH, PATH, combined
from rl.jobs.run import Run

export_options = combined(
    click.option("--output", type=PATH, metavar="DIR", required=True, help="A new or empty folder."),
    click.option("--merge", is_flag=True, help="Merge the adapter into the base model, and add its tokenizer."),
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
    from rl.export.export import export  # late: completion need not wait for it

    export(run, **options)


@click.command()
@click.argument("job", metavar="ID", type=NAME_OR_PATH)
@export_options
def download_command(job: str, **options: Any) -> None:
    """Writes a run's adapter, or a standalone model. ID is a job's id, or a run folder."""
    from rl.export.export import export  # late: completion need not wait for it

    export(Run(job).path, **options)
