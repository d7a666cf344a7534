"""Uploads an export to the Hugging Face Hub."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import httpx
from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.utils import HFValidationError, validate_repo_id

from rl_core.errors import InputError, RunError

HUB_ERRORS = (HfHubHTTPError, httpx.HTTPError, OfflineModeIsEnabled)


def check_can_push(name: str) -> None:
    try:
        validate_repo_id(name)
    except HFValidationError:
        raise InputError(f'--push "{name}": write NAME or OWNER/NAME, in letters, digits, "-", "_" and ".".') from None
    if not get_token():
        raise InputError("--push needs a token with write access. Run `hf auth login`, or set HF_TOKEN.")


def check_names_no_path(base: str) -> None:
    """Refuses an adapter whose base is a folder here. Nobody else could load it, and all would see the path."""
    if base.startswith(("/", "~", ".")) or base.count("/") != 1 or Path(base).exists():
        raise InputError(
            f'the adapter\'s base, "{base}", is a folder on this machine. Push a whole model, with --merge.'
        )


@dataclass
class HubRepository:
    name: str  # with its owner
    is_public: bool

    @classmethod
    def prepare(cls, name: str, public: bool) -> Self:
        """Creates the repository, or checks that an upload to it would neither leak nor mix with another model."""
        try:
            name = HfApi().create_repo(name, private=not public, exist_ok=True).repo_id
            found = HfApi().model_info(name)
        except HUB_ERRORS as error:
            raise InputError(f'the Hub cannot take "{name}": {_reason(error)}') from None
        if not (found.private or public):
            raise InputError(f'"{name}" exists and is public. Add --public, or choose another name.')
        if {file.rfilename for file in found.siblings or []} - {".gitattributes"}:
            raise InputError(f'"{name}" is not empty. Choose another name, or upload an export with `hf upload`.')
        return cls(name, is_public=not found.private)

    def upload(self, folder: Path, how_to_retry: str) -> None:
        api = HfApi()
        try:
            api.upload_folder(repo_id=self.name, folder_path=folder, commit_message="Add the trained weights")
        except HUB_ERRORS as error:
            raise RunError(f'the upload to "{self.name}" failed: {_reason(error)}', how_to_retry) from None
        print(f"pushed to {api.endpoint}/{self.name}, which is {'public' if self.is_public else 'private'}")


def _reason(error: Exception) -> str:
    if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403):
        return "it refused the token, which needs write access there."
    return " ".join(str(error).split())[:300]
