"""Finds the folder for what belongs to the user, and not to one run."""

import os
from pathlib import Path

from platformdirs import user_data_path


def home() -> Path:
    return Path(os.environ.get("TERCET_HOME") or user_data_path("tercet")).expanduser().absolute()


def make_folder(name: str = "") -> Path:
    """Returns the home folder, or a folder within it, and creates it if need be. Only its owner can enter it."""
    home().mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = home() / name
    folder.mkdir(exist_ok=True)
    return folder
