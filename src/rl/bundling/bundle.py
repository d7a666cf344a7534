"""Collects the files that `rl.train` puts in a run: an environment, its data, a loss, and the user's modules."""

import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rl.bundling import modules
from rl.bundling.source import SourceWriter
from rl_core.config import Config
from rl_core.errors import InputError

Rows = Iterable[Mapping[str, Any]]
ENVIRONMENT_FILE = "bundle.py"
LOSS_FILE = "bundled_loss.py"
LOADER = """

def load_environment():
    import json, pathlib, datasets

    def rows(file):
        lines = pathlib.Path(__file__).with_name(file).read_bytes().splitlines()
        return datasets.Dataset.from_list([json.loads(line) for line in lines])

    return {builder}(**{args}, **{{key: rows(file) for key, file in {data}.items()}})
"""


class Bundle:
    """Everything that a run needs from the caller's process, as the contents of files.

    It is all read when the bundle is made, so that what cannot be bundled is refused before the run has a folder.
    """

    def __init__(
        self,
        env_class: Callable[..., Any] | None,
        env_args: Mapping[str, Any] | None,
        train_dataset: Rows | None,
        eval_dataset: Rows | None,
        local_modules: Sequence[modules.Module],
        loss: Callable[..., Any] | None,
    ) -> None:
        self.env_name: str = getattr(env_class, "__name__", "")
        self.has_eval_data = eval_dataset is not None
        self._files: dict[str, bytes] = {}
        self._writers: list[SourceWriter] = []

        given = {"train_dataset": train_dataset, "eval_dataset": eval_dataset}
        datasets = {title: rows for title, rows in given.items() if rows is not None}
        if env_class is not None:
            self._add_environment(env_class, dict(env_args or {}), datasets)
        elif env_args or datasets:
            raise InputError("env_args and the datasets are for env_class. Name that too, or reward_funcs.")
        if loss:
            self._add_loss(loss)
        self._add_modules(local_modules)

    @property
    def names(self) -> list[str]:
        """The names of the bundled files, classes and functions."""
        definitions = [name for writer in self._writers for name in writer.defined]
        return sorted({*self._files, *definitions})

    def write(self, config: Config, folder: Path) -> Config:
        """Writes the files into the folder, and returns the config that names them there."""
        for name, contents in self._files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(contents)
        config = config.model_copy(deep=True)
        if ENVIRONMENT_FILE in self._files:
            config.env[0].id = str(folder / ENVIRONMENT_FILE)
        if LOSS_FILE in self._files:
            config.loss.name = f"{folder / LOSS_FILE}:bundled_loss"
        return config

    def _add_environment(self, builder: Callable[..., Any], args: dict[str, Any], datasets: dict[str, Rows]) -> None:
        if not (callable(builder) and self.env_name):
            raise InputError("env_class must be an environment's class or a function that builds one, not an instance.")
        signature = inspect.signature(builder)
        file_by_parameter = {}
        for title, rows in datasets.items():
            self._files[f"{title}.jsonl"] = _as_json_lines(title, rows)
            parameter = title
            if title == "train_dataset" and title not in signature.parameters:
                parameter = "dataset"  # as verifiers calls it
            file_by_parameter[parameter] = f"{title}.jsonl"
        try:
            signature.bind(**args, **file_by_parameter)
        except TypeError as error:
            passed = ", ".join([*args, *file_by_parameter]) or "nothing"
            raise InputError(f"{self.env_name} is called with {passed}: {error}.") from None

        writer = self._new_writer()
        entries = [f"{key!r}: {writer.expression(value, f'env_args[{key!r}]')}" for key, value in args.items()]
        builder_source = writer.expression(builder, "env_class")
        loader = LOADER.format(builder=builder_source, args="{" + ", ".join(entries) + "}", data=file_by_parameter)
        text = writer.text()
        if "load_environment" in writer.defined:  # the user's function has the name that the loader needs
            text += "\n\n_own_loader = load_environment\n"
            loader = loader.replace("return load_environment(", "return _own_loader(")
        self._files[ENVIRONMENT_FILE] = (text + loader).encode()

    def _add_loss(self, loss: Callable[..., Any]) -> None:
        writer = self._new_writer()
        loss_source = writer.expression(loss, "loss")
        self._files[LOSS_FILE] = f"{writer.text()}\n\nbundled_loss = {loss_source}\n".encode()

    def _add_modules(self, local_modules: Any) -> None:
        """Adds the modules that the user lists, and every local module that they or the bundled source import."""
        if not isinstance(local_modules, list | tuple | set):
            local_modules = [local_modules]
        listed_paths = {modules.find(module) for module in local_modules}
        imported_names = {name for writer in self._writers for name in writer.modules}
        imported_names |= {path.stem for path in listed_paths}
        for path in listed_paths | modules.local_closure(imported_names):
            if path.name in (ENVIRONMENT_FILE, LOSS_FILE):
                raise InputError(f"a run's own file is called {path.name}. Rename {path}")
            self._files |= modules.read(path)

    def _new_writer(self) -> SourceWriter:
        writer = SourceWriter()
        self._writers.append(writer)
        return writer


def _as_json_lines(title: str, rows: Rows) -> bytes:
    listed = [] if isinstance(rows, str | Mapping | Path) else list(rows)
    if not listed or not all(isinstance(row, Mapping) for row in listed):
        raise InputError(f"{title} must be a list of dicts or a Dataset, and not empty.")
    # A Dataset takes its columns from the first row, so every row gets them all.
    empty_row = dict.fromkeys(key for row in listed for key in row)
    try:
        return b"".join(json.dumps(empty_row | dict(row)).encode() + b"\n" for row in listed)
    except (TypeError, ValueError) as error:
        raise InputError(f"{title} must hold plain data: {error}.") from None
