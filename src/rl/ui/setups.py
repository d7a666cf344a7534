"""Holds the run that the user sets up on the page. It can be checked, launched, or written out as a file."""

import copy
import io
import json
import pprint
import shutil
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import tomli_w

from orchestrator.worker.loading import locate
from rl.config_loading import load_or_refuse
from rl.jobs.submit import check_names
from rl.ui.problems import find_problems
from rl.ui.uploads import explaining_faults, path_of, preview
from rl_core.config import Config
from rl_core.config.foreign.tables import peek, pop, put
from rl_core.config.sources import ConfigSource
from rl_core.errors import InputError
from rl_core.run.folder import run_name
from rl_envs._data.columns import Columns
from rl_envs._data.layouts import Reader
from rl_envs._data.tables import Table

# The uploads lie here, within a run's bundle or an exported zip.
DATA_FOLDER = "data"
DOCUMENTS_FOLDER = "data/documents"
SCRIPT = "import rl\n\nconfig = {config}\n\nrun = rl.train(config)\nprint(run.id, run.url)\nprint(run.wait())\n"


class Setup(msgspec.Struct, forbid_unknown_fields=True):
    """A config and the uploads that it uses, as the page sends them."""

    settings: dict[str, Any]  # the config, without the paths of the uploads
    dataset: str = ""  # the id of an upload
    documents: list[str] = []  # the ids of uploads

    def config(self) -> Config:
        """Returns the validated config. Its paths to the uploads are relative, until `write_bundle` sets them."""
        config = load_or_refuse([ConfigSource("the set-up", self._settings_with_paths())], warn=lambda notice: None)
        try:
            config.to_toml()
        except TypeError:
            raise InputError("the environment's args cannot hold null. Leave such a key out.") from None
        return config

    def check(self) -> None:
        """Checks what needs no model: the settings, the environment's name, and every row against the rewards."""
        for problem in find_problems(self.settings):
            raise InputError(f"{problem.key}: {problem.text.replace('{limit}', str(problem.limit))}")
        config = self.config()
        check_names(config)
        if self.dataset:
            _check_rows(path_of(self.dataset), json.dumps(config.env[0].args))

    def local_paths(self) -> dict[str, Path]:
        """Returns the files and folders of this machine that the settings name, by their keys."""
        paths = {}
        for key in ("model", "teacher.model", "chat_template"):
            name = peek(self.settings, key)
            if isinstance(name, str) and name and Path(name).expanduser().exists():
                paths[key] = Path(name).expanduser().absolute()
        with suppress(InputError):
            location = locate(self.settings["env"][0]["id"], None, warn=lambda text: None)
            if isinstance(location, Path):
                paths["env"] = location
        return paths

    def what_to_bring(self) -> str:
        paths = ", ".join(map(str, self.local_paths().values()))
        return (
            paths and f"An export names these by their paths. On another machine, bring them and change those: {paths}"
        )

    def write_bundle(self, config: Config, folder: Path) -> Config:
        """Copies the uploads into the folder, and returns the config that names them there."""
        for name, path in self._uploads_by_path().items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)
        config = config.model_copy(deep=True)
        for key, relative_path in self._path_args().items():
            config.env[0].args[key] = str(folder / relative_path)
        return config

    def export(self, kind: str, with_data: bool) -> tuple[str, bytes]:
        """Returns a file's name and contents. With the data it is a zip, which is run from where it is unpacked."""
        stem = f"train-{run_name(self.config())}"
        if kind not in FORMATS:
            raise InputError(f"choose a format from: {', '.join(FORMATS)}.")
        text = FORMATS[kind](self._settings_with_paths())
        if kind in ("toml", "py") and (note := self.what_to_bring()):
            text = f"# {' '.join(note.split())}\n{text}"
        uploads = self._uploads_by_path()
        if not (with_data and uploads):
            return f"{stem}.{kind}", text.encode()

        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(f"{stem}.{kind}", text)
            for name, path in uploads.items():
                archive.write(path, name)
        return f"{stem}-{kind}.zip", packed.getvalue()

    def _uploads_by_path(self) -> dict[str, Path]:
        """Returns each uploaded file by the relative path that it gets."""
        uploads = {}
        if self.dataset:
            uploads[self._path_args()["path"]] = path_of(self.dataset)
        for number, document in enumerate(self.documents):
            path = path_of(document)
            name = f"{DOCUMENTS_FOLDER}/{path.name}"
            if name in uploads:  # two documents have one name
                name = f"{DOCUMENTS_FOLDER}/{number}/{path.name}"
            uploads[name] = path
        return uploads

    def _path_args(self) -> dict[str, str]:
        """Returns the args through which the environment finds the uploads."""
        args = {}
        if self.dataset:
            args["path"] = f"{DATA_FOLDER}/{path_of(self.dataset).name}"
        if self.documents:
            args["corpus_dir"] = DOCUMENTS_FOLDER
        return args

    def _settings_with_paths(self) -> dict[str, Any]:
        self._uploads_by_path()  # this refuses an upload that is gone
        settings = copy.deepcopy(self.settings)
        env = settings["env"][0]
        if path_args := self._path_args():
            env["args"] |= path_args
        for key, path in self.local_paths().items():  # so that an export runs from any folder
            if key == "env":
                env |= {"id": str(path), "name": Path(env["id"]).stem}
            else:
                pop(settings, key)
                put(settings, key, str(path), key)
        if self.dataset and not self._has_held_out_rows(env["args"]):
            settings.pop("eval", None)  # it would be of the training rows
        return settings

    def _has_held_out_rows(self, args: dict[str, Any]) -> bool:
        return bool(
            preview(self.dataset, _columns(args), args.get("encoding", ""), args.get("eval_fraction", 0.1))["held_out"]
        )


def _columns(env_args: dict[str, Any]) -> Columns:
    return Columns(
        env_args.get("prompt_column"),
        env_args.get("answer_column"),
        env_args.get("prompt_template"),
        json_answers="json" in env_args.get("rewards", {}),
    )


@lru_cache(maxsize=8)  # a large file takes half a minute, and an upload never changes
def _check_rows(dataset: Path, env_args_as_json: str) -> None:
    """Reads every row as the `dataset` environment would, and raises InputError for one that it would refuse."""
    from rl_envs.dataset import Task, read_rewards  # late: verifiers is slow to import

    env_args = json.loads(env_args_as_json)
    rewards = dict(env_args.get("rewards", {}))
    rewards.pop("judge", None)  # it needs secrets
    few_shot = env_args.get("few_shot", 0)
    with explaining_faults(dataset):
        reader = Reader(Table(str(dataset), env_args.get("encoding")), _columns(env_args))
        task = Task(read_rewards(rewards), few_shot=few_shot)
        task.load_examples(reader, None, env_args.get("eval_fraction", 0.1))


def _as_json(settings: dict[str, Any]) -> str:
    return json.dumps(settings, indent=2)


def _as_script(settings: dict[str, Any]) -> str:
    return SCRIPT.format(config=pprint.pformat(settings, sort_dicts=False))


def _as_notebook(settings: dict[str, Any]) -> str:
    cell: dict[str, Any] = {
        "cell_type": "code",
        "id": "train",
        "metadata": {},
        "execution_count": None,
        "outputs": [],
        "source": _as_script(settings),
    }
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = {"nbformat": 4, "nbformat_minor": 5, "metadata": {"kernelspec": kernel}, "cells": [cell]}
    return json.dumps(notebook, indent=1)


FORMATS: dict[str, Callable[[dict[str, Any]], str]] = {
    "toml": tomli_w.dumps,
    "json": _as_json,
    "py": _as_script,
    "ipynb": _as_notebook,
}
