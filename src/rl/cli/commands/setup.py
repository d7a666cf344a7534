"""`rl setup` writes example configs, named models for `rl eval`, and an environment to edit."""

import shutil
from pathlib import Path

import click

from rl.cli.options import PATH
from rl.examples import ENV_TEMPLATE, EXAMPLES
from rl_core.errors import InputError


@click.command()
@click.argument("folder", type=PATH, default=".")
def setup_command(folder: Path) -> None:
    """Writes a workspace into FOLDER, or into this folder. Files that exist are kept."""
    sources = {
        path.relative_to(EXAMPLES): path for path in sorted(EXAMPLES.rglob("*")) if path.suffix in (".toml", ".csv")
    }
    sources[Path("environments/sums/sums.py")] = ENV_TEMPLATE
    for name, source in sources.items():
        target = folder.expanduser() / name
        was_copied = _copy_if_absent(source, target)
        print("wrote" if was_copied else "kept ", target)
    print("\nThere, try:\n  rl submit @ configs/quickstart.toml\n  rl eval @ configs/eval.toml -m small\n  rl ui")


def _copy_if_absent(source: Path, target: Path) -> bool:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists():
            return False
        shutil.copyfile(source, target)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Choose another folder.") from None
    return True
