"""The files that `rl.train` puts in a run: an environment's module, its data, a loss, and the user's modules."""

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
ENVIRONMENT, LOSS = "bundle.py", "bundled_loss.py"
LOADER = """

def load_environment():
    import json, pathlib, datasets

    def rows(file):
        lines = pathlib.Path(__file__).with_name(file).read_bytes().splitlines()
        return datasets.Dataset.from_list([json.loads(line) for line in lines])

    return {builder}(**{args}, **{{key: rows(file) for key, file in {data}.items()}})
"""


class Bundle:
    def __init__(
        self,
        env_class: Callable[..., Any] | None,
        env_args: Mapping[str, Any] | None,
        train: Rows | None,
        held_out: Rows | None,
        local_modules: Sequence[modules.Module],
        loss: Callable[..., Any] | None,
    ) -> None:
        """Everything is read now, so that what cannot be bundled is refused before a folder is made."""
        self._files: dict[str, bytes] = {}
        self.env_name, self.has_eval_data = getattr(env_class, "__name__", ""), held_out is not None
        self._writers = {ENVIRONMENT: SourceWriter(), LOSS: SourceWriter()}
        if env_class is not None:
            self._add_environment(env_class, dict(env_args or {}), {"train_dataset": train, "eval_dataset": held_out})
        elif env_args or train is not None or held_out is not None:
            raise InputError("env_args and the datasets are for env_class. Name that too.")
        if loss:
            function = self._writers[LOSS].expression(loss, "loss")
            self._files[LOSS] = f"{self._writers[LOSS].text()}\n\nbundled_loss = {function}\n".encode()
        listed: Any = [local_modules] if not isinstance(local_modules, list | tuple | set) else local_modules
        imported = {name for writer in self._writers.values() for name in writer.modules}
        stated = set(map(modules.find, listed))
        for path in stated | modules.with_imports(imported | {path.stem for path in stated}):
            if path.name in (ENVIRONMENT, LOSS):
                raise InputError(f"a run's own file is called {path.name}. Rename {path}")
            self._files |= modules.read(path)
        self.names = sorted({*self._files, *(name for writer in self._writers.values() for name in writer.defined)})

    def write(self, config: Config, folder: Path) -> Config:
        for name, data in self._files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        config = config.model_copy(deep=True)
        if ENVIRONMENT in self._files:
            config.env[0].id = str(folder / ENVIRONMENT)
        if LOSS in self._files:
            config.loss.name = f"{folder / LOSS}:bundled_loss"
        return config

    def _add_environment(self, builder: Callable[..., Any], args: dict[str, Any], data: dict[str, Rows | None]) -> None:
        if not (callable(builder) and self.env_name):
            raise InputError("env_class must be an environment's class or a function that builds one, not an instance.")
        signature, writer, files = inspect.signature(builder), self._writers[ENVIRONMENT], {}
        for title, rows in data.items():
            if rows is not None:
                self._files[f"{title}.jsonl"] = _lines(title, rows)
                key = (
                    title if title == "eval_dataset" or title in signature.parameters else "dataset"
                )  # as in verifiers
                files[key] = f"{title}.jsonl"
        try:
            signature.bind(**args, **files)
        except TypeError as error:
            raise InputError(
                f"{self.env_name} is called with {', '.join([*args, *files]) or 'nothing'}: {error}."
            ) from None
        shown = ", ".join(f"{key!r}: {writer.expression(value, f'env_args[{key!r}]')}" for key, value in args.items())
        loader = LOADER.format(builder=writer.expression(builder, "env_class"), args=f"{{{shown}}}", data=files)
        text = writer.text()
        if "load_environment" in writer.defined:  # the user's own
            text += "\n\n_own_loader = load_environment\n"
            loader = loader.replace("return load_environment(", "return _own_loader(")
        self._files[ENVIRONMENT] = (text + loader).encode()


def _lines(title: str, rows: Rows) -> bytes:
    listed = [] if isinstance(rows, str | Mapping | Path) else list(rows)
    if not listed or not all(isinstance(row, Mapping) for row in listed):
        raise InputError(f"{title} must be a list of dicts or a Dataset, and not empty.")
    columns = dict.fromkeys(key for row in listed for key in row)  # a Dataset takes its columns from the first row
    try:
        return b"".join(json.dumps(columns | dict(row)).encode() + b"\n" for row in listed)
    except (TypeError, ValueError) as error:
        raise InputError(f"{title} must hold plain data: {error}.") from None
