"""The page's new run: a config and the uploads that it names. It is launched, tried, or written out as a file."""

import io
import json
import pprint
import shutil
import zipfile
from collections import deque
from pathlib import Path
from typing import Any

import msgspec
import tomli_w

from rl.jobs.submit import check_names
from rl.ui.uploads import explained, path_of
from rl_core.config import Config
from rl_core.config.load import merge_sources
from rl_core.config.sources import ConfigSource
from rl_core.errors import InputError
from rl_core.run.folder import run_name
from rl_envs._data.layouts import Columns, Reader
from rl_envs._data.tables import Table

DATA, DOCUMENTS = "data", "data/documents"
CODE = "import rl\n\nconfig = {config}\n\nrun = rl.train(config)\nprint(run.id, run.url)\nprint(run.wait())\n"


class Setup(msgspec.Struct, forbid_unknown_fields=True):
    settings: dict[str, Any]  # a config, short of the paths of these:
    dataset: str = ""
    documents: list[str] = []

    def files(self) -> dict[str, Path]:
        """By their paths from the working directory, for an export."""
        found = {f"{DATA}/{path.name}": path for path in map(path_of, filter(None, [self.dataset]))}
        for number, path in enumerate(map(path_of, self.documents)):
            name = f"{DOCUMENTS}/{path.name}"
            found[f"{DOCUMENTS}/{number}/{path.name}" if name in found else name] = path
        return found

    def table(self) -> dict[str, Any]:
        table = json.loads(json.dumps(self.settings))
        paths = {"path": next(iter(self.files()))} if self.dataset else {}
        if paths := paths | ({"corpus_dir": DOCUMENTS} if self.documents else {}):
            table["env"][0]["args"] |= paths
        return table

    def config(self) -> Config:
        loaded = merge_sources([ConfigSource("the set-up", self.table())])
        if loaded.blockers:
            raise InputError("\n".join(loaded.blockers))
        try:
            loaded.config.to_toml()
        except TypeError:
            raise InputError("the environment's args cannot hold null. Leave such a key out.") from None
        return loaded.config

    def check(self) -> None:
        """What can be seen without a model: the settings, the environment's name, and every row against the rewards."""
        check_names(config := self.config())
        if self.dataset:
            from rl_envs._data.examples import read_examples  # late: verifiers is slow to import
            from rl_envs.dataset import checker, read_rewards

            args, path = config.env[0].args, path_of(self.dataset)
            rewards = {name: each for name, each in args.get("rewards", {}).items() if name != "judge"}  # needs secrets
            columns = Columns(args.get("prompt_column"), args.get("answer_column"), args.get("prompt_template"))
            with explained(path):
                reader = Reader(Table(str(path), args.get("encoding")), columns)
                deque(read_examples(reader, checker(read_rewards(rewards))), maxlen=0)

    def furnish(self, config: Config, folder: Path) -> Config:
        for name, path in self.files().items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)
        config = config.model_copy(deep=True)
        for key in ["path"] * bool(self.dataset) + ["corpus_dir"] * bool(self.documents):
            config.env[0].args[key] = str(folder / config.env[0].args[key])
        return config

    def export(self, kind: str, with_data: bool) -> tuple[str, bytes]:
        """A file's name and contents. With the data it is a zip, which is run from where it is unpacked."""
        stem, table = f"train-{run_name(self.config())}", self.table()
        code = CODE.format(config=pprint.pformat(table, sort_dicts=False))
        cell: dict[str, Any] = {
            "cell_type": "code",
            "id": "train",
            "metadata": {},
            "execution_count": None,
            "outputs": [],
            "source": code,
        }
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
        notebook = {"nbformat": 4, "nbformat_minor": 5, "metadata": kernel, "cells": [cell]}
        texts = {
            "toml": tomli_w.dumps(table),
            "json": json.dumps(table, indent=2),
            "py": code,
            "ipynb": json.dumps(notebook, indent=1),
        }
        if kind not in texts:
            raise InputError(f"choose a format from: {', '.join(texts)}.")
        if not (with_data and self.files()):
            return f"{stem}.{kind}", texts[kind].encode()
        with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(f"{stem}.{kind}", texts[kind])
            for name, path in self.files().items():
                archive.write(path, name)
        return f"{stem}-{kind}.zip", packed.getvalue()
