"""Every table of the config is built from this base class and these types of value."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic_core import PydanticCustomError


def _string_as_list(value: Any) -> Any:
    """Lets a user write `stop = "x"` for `stop = ["x"]`."""
    return [value] if isinstance(value, str) else value


Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(_string_as_list)]
Version = Annotated[str, Field(pattern=r"^\d+\.\d+[\w.+]*$")]  # of a package
Count = Annotated[int, Field(ge=1)]
CountOrAll = Annotated[int, Field(ge=-1)]
Share = Annotated[float, Field(ge=0, le=1)]


class Section(BaseModel):
    """A section is one TOML table. It refuses unknown keys, and converts no value to another type."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True)


def conflict(message: str, *keys: str) -> PydanticCustomError:
    """Returns an error about several keys, so that the user can be told which file set each of them."""
    return PydanticCustomError("conflict", "{message}", {"message": message, "keys": keys})
