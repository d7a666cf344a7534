"""An [[env]] entry's `system_prompt` replaces the environment's own, both for the model and in the records."""

from orchestrator.worker.protocol import Json
from rl_core.errors import InputError


def with_system_prompt(messages: list[Json], text: str | None) -> list[Json]:
    """Replaces the system message, or adds one. None leaves the messages as they are."""
    if text is None or not messages:
        return messages
    if messages[0]["role"] == "text":
        raise InputError("a system prompt needs a chat, and this environment's prompts are plain texts.")
    rest = messages[1:] if messages[0]["role"] == "system" else messages
    return [{"role": "system", "content": text}, *rest]
