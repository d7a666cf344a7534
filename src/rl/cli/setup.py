"""`rl setup`: example configs, named models for `rl eval`, and an environment to edit."""

import argparse
import shutil
from pathlib import Path

from rl_core.errors import InputError

EXAMPLES = Path(__file__).parents[1] / "examples"
TEMPLATE = EXAMPLES / "env_template.py"


def setup_command(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("rl setup", description="Writes a workspace. Files that exist are kept.")
    parser.add_argument("folder", nargs="?", default=".", type=Path, help="default: this one")
    root = parser.parse_args(arguments).folder.expanduser()
    wanted = {path.relative_to(EXAMPLES): path for path in sorted(EXAMPLES.rglob("*.toml"))}
    for name, source in (wanted | {Path("environments/sums/sums.py"): TEMPLATE}).items():
        try:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            if not (kept := (root / name).exists()):
                shutil.copyfile(source, root / name)
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror}. Choose another folder.") from None
        print("kept " if kept else "wrote", root / name)
    print("\nThere, try:\n  rl submit @ configs/quickstart.toml\n  rl eval @ configs/eval.toml -m small\n  rl ui")
