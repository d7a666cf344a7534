"""`rl chat` talks to a trained model in the terminal, and `rl serve` gives it an OpenAI-compatible endpoint."""

import os
import socket
from pathlib import Path

import click

from rl.cli.config_arguments import ConfigArguments, ConfigCommand
from rl.cli.options import NAME_OR_PATH
from rl_core.errors import InputError
from rl_core.run.tasks import ServeTask


@click.command(cls=ConfigCommand)
@click.argument("run", type=NAME_OR_PATH)
@click.option("--env", "env_name", default="", metavar="NAME", help="Whose prompt and tools. Default: the run's first.")
@click.option("--plain", is_flag=True, help="Leave out the run's system prompt, examples and tools.")
def chat_command(arguments: ConfigArguments, run: str, env_name: str, plain: bool) -> None:
    """Talks to RUN, with its system prompt and tools. RUN may also be a job's id, a checkpoint or any model."""
    from rl.trying.chat import chat  # late: completion need not wait for these
    from rl.trying.serve import Subject, config_for
    from rl.trying.session import Session

    subject = Subject.find(run)
    config = config_for(subject, None if plain else env_name, arguments.sources())
    is_greedy = arguments.flag_value("sampling.temperature") is None
    with Session(subject, config, is_greedy, widens_context=arguments.flag_value("max_seq_len") is None) as session:
        chat(session)


@click.command(cls=ConfigCommand)
@click.argument("run", type=NAME_OR_PATH)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, metavar="N", help="On localhost. Default: 8000.")
@click.option("-k", "--api-key-var", default="", metavar="NAME", help="A variable with the key that clients must send.")
def serve_command(arguments: ConfigArguments, run: str, port: int, api_key_var: str) -> None:
    """Serves RUN on localhost, with OpenAI's chat API. RUN may also be a job's id, a checkpoint or any model."""
    if api_key_var and not os.environ.get(api_key_var):
        raise InputError("-k must name a variable that holds the key, and is set in your shell.")
    try:
        socket.create_server(("127.0.0.1", port)).close()  # before the model loads
    except OSError as error:
        raise InputError(
            f"cannot listen on port {port}: {os.strerror(error.errno or 0)}. Choose another --port."
        ) from None
    from rl.trying.serve import Subject, config_for, serve  # late: completion need not wait for it

    subject = Subject.find(run)
    task = ServeTask(Path(run).expanduser().resolve().name, port, api_key_var=api_key_var)
    config = config_for(subject, None, arguments.sources())
    serve(subject.name, config, task, widens_context=arguments.flag_value("max_seq_len") is None)
