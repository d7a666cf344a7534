"""Finds the model, and any adapter on it, that a run is to serve as its teacher."""

from dataclasses import dataclass, replace
from pathlib import Path

from rl.models.bases import base_name, check_base
from rl.models.find_weights import StoredAdapter, as_adapter, find_weights
from rl.models.hub import fetch_folder, holds_adapter
from rl.models.model_info import ModelInfo, describe_model, fetch_model
from rl.models.setups import can_see_images, trained_setup, with_chat_template, with_setup
from rl_core.config import Config, Lora
from rl_core.errors import InputError


@dataclass(frozen=True)
class TeacherModel:
    name: str  # of the model that is served, which is an adapter's base
    info: ModelInfo
    adapter: StoredAdapter | None
    max_seq_len: int

    @property
    def rank(self) -> int:
        return self.adapter.rank if self.adapter else 1


def describe_teacher(config: Config) -> TeacherModel | None:
    """Returns None if the run serves no teacher. It downloads no weights but an adapter's."""
    if not (config.teacher and config.serves_teacher):
        return None
    try:
        name, adapter = _model_and_adapter(config.teacher.model)
        info = describe_model(name, max_seq_len=1, to_train=False)
        info = with_setup(info, _settings(config, name, info), trained_setup(adapter.folder if adapter else None, name))
    except InputError as error:
        raise InputError(f"teacher.model: {error}") from None
    # A judge reads all of a group's rollouts at once.
    wanted = config.max_seq_len * config.rollouts_per_example
    return TeacherModel(name, info, adapter, min(wanted, info.context_length or wanted))


def fetch_teacher(teacher: TeacherModel, config: Config) -> TeacherModel:
    """Gets the teacher's files, and checks that an adapter belongs on them."""
    try:
        info = fetch_model(teacher.name, teacher.max_seq_len, to_train=False, with_code=config.trust_remote_code)
        trained = trained_setup(teacher.adapter.folder if teacher.adapter else None, teacher.name)
        info = with_chat_template(
            replace(info, setup=teacher.info.setup), _settings(config, teacher.name, info), trained
        )
        if teacher.adapter:
            check_base(teacher.adapter, teacher.name, info.folder)
    except InputError as error:
        raise InputError(f"teacher.model: {error}") from None
    return replace(teacher, info=info)


def _settings(config: Config, name: str, info: ModelInfo) -> Config:
    """A teacher that can see images sees them as the policy does."""
    settings = config.as_teacher(name, config.max_seq_len, Lora())
    return settings if can_see_images(info) else settings.model_copy(update={"images": None})


def _model_and_adapter(name: str) -> tuple[str, StoredAdapter | None]:
    is_local = Path(name).expanduser().is_dir()
    if not is_local and not holds_adapter(fetch_folder(name, with_weights=False)):
        return name, None
    folder = find_weights(name)
    adapter = as_adapter(folder)
    return (base_name(adapter), adapter) if adapter else (str(folder), None)
