"""`rl ui` serves the web page."""

import click

from rl.jobs.home import DEFAULT_PORT


@click.command()
@click.option("--port", type=int, default=DEFAULT_PORT, metavar="N", help=f"0 takes any. Default: {DEFAULT_PORT}.")
def ui_command(port: int) -> None:
    """Serves the web page, on this machine alone."""
    from rl.ui.server import serve  # late: completion need not wait for it

    serve(port)
