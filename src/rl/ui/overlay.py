"""Names the runs of an overlay by the settings in which they differ."""

from contextlib import suppress
from typing import Any

from rl.jobs.status import settings_of
from rl_core.config.keys import flatten
from rl_core.errors import InputError
from rl_core.run.folder import RunFolder
from rl_core.secrets import by_name, without_literals

NOT_SETTINGS = ("name", "output_dir")
MAX_NAMED_SETTINGS = 4
MAX_VALUE_CHARACTERS = 40


def labels(folders: dict[str, RunFolder]) -> dict[str, str]:
    """Returns a label by id. Where the settings do not tell two runs apart, it has the id too."""
    settings = {id: _flat_settings(folder) for id, folder in folders.items()}
    keys = dict.fromkeys(key for each in settings.values() for key in each if key not in NOT_SETTINGS)
    differing = [key for key in keys if len({str(each.get(key)) for each in settings.values()}) > 1]
    named = {
        id: ", ".join(f"{key} = {_shortened(each.get(key, 'unset'))}" for key in differing[:MAX_NAMED_SETTINGS])
        for id, each in settings.items()
    }
    texts = list(named.values())
    return {id: text if text and texts.count(text) == 1 else f"{id} {text}".strip() for id, text in named.items()}


def _flat_settings(folder: RunFolder) -> dict[str, Any]:
    with suppress(InputError):
        table = without_literals(by_name(settings_of(folder).model_dump(exclude_none=True)))
        own_folder = f"{folder.path}/"  # in which each run has its copy of an upload
        return {key: str(value).replace(own_folder, "") for key, value in flatten(table).items()}
    return {}


def _shortened(text: str) -> str:
    return text if len(text) <= MAX_VALUE_CHARACTERS else "…" + text[-MAX_VALUE_CHARACTERS:]
