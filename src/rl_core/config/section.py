"""What every table of the config is made of."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic_core import PydanticCustomError

Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Count = Annotated[int, Field(ge=1)]
CountOrAll = Annotated[int, Field(ge=-1)]
Share = Annotated[float, Field(ge=0, le=1)]


def conflict(message: str, *keys: str) -> PydanticCustomError:
    """An error about several keys, so that the message can name the file that set each."""
    return PydanticCustomError("conflict", "{message}", {"message": message, "keys": keys})


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True)
