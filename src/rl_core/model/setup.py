"""A model's set-up is how it is run, beyond what its own files say. Trained weights carry theirs with them."""

from pathlib import Path
from typing import Any, Self

import msgspec

from rl_core.errors import InputError

SETUP_FILE = "tercet_setup.json"
TEMPLATE_FILE = "chat_template.jinja"  # where transformers keeps a chat template

# A base model has never learned to end a turn, and goes on to write the user's next one.
PLAIN_STOP = "\nUser:"
PLAIN_MARK = "{#- A reply also ends where the model begins a line with User: -#}"
PLAIN_TEMPLATE = (
    PLAIN_MARK
    + """
{{- bos_token if bos_token and bos_token != eos_token else '' }}
{%- for message in messages %}
    {{- '' if loop.first else '\\n\\n' }}
    {%- if message.role == 'system' %}
        {{- message.content }}
    {%- elif message.role == 'assistant' %}
        {{- 'Assistant: ' + message.content + (eos_token if loop.last and eos_token else '') }}
    {%- else %}
        {{- 'User: ' + message.content }}
    {%- endif %}
{%- endfor %}
{{- '\\n\\nAssistant:' if add_generation_prompt else '' }}"""
)


class ModelSetup(msgspec.Struct, frozen=True, omit_defaults=True):
    """The trainer, the servers and every later eval must agree on these, or they run different models."""

    chat_template: str | None = None  # its text. None is the model's own, and "" is none at all
    nf4: bool = False  # whether the base model is in 4 bits
    image_settings: dict[str, Any] | None = None  # of the image processor. None if the model sees no images

    @property
    def sees_images(self) -> bool:
        return self.image_settings is not None

    def save(self, weights: Path) -> None:
        if self != ModelSetup():
            (weights / SETUP_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(self)))

    @classmethod
    def of(cls, weights: Path) -> Self:
        """Returns the set-up with which these weights were trained. Other tools save at most the template."""
        try:
            if (weights / SETUP_FILE).exists():
                return msgspec.json.decode((weights / SETUP_FILE).read_bytes(), type=cls)
            if (weights / TEMPLATE_FILE).exists():
                return cls(chat_template=(weights / TEMPLATE_FILE).read_text("utf-8-sig"))
        except (OSError, ValueError) as error:
            raise InputError(f"{weights} is damaged: {error}") from None
        return cls()
