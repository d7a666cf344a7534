"""An algorithm's state is a dict of plain data, so that a checkpoint can store it as JSON."""

import json
from typing import Any

from rl_core.errors import RunError

State = dict[str, Any]


def checked_state(state: State, owner: str) -> State:
    """Returns a copy that has been through JSON, so that a run sees the same state whether it was resumed or not."""
    try:
        _check_keys(state)
        return json.loads(json.dumps(state, allow_nan=False, default=_as_plain_data))
    except (TypeError, ValueError) as error:
        raise RunError(f"the state of {owner} must hold finite numbers, text, lists and dicts: {error}.") from None


def _check_keys(value: Any) -> None:
    """JSON would turn a number into text, and a lookup by that number would then find nothing."""
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise TypeError(f"the key {key!r} is no text, so write str(key)")
        value = list(value.values())
    if isinstance(value, list | tuple):
        for inner in value:
            _check_keys(inner)


def _as_plain_data(value: Any) -> Any:
    if not hasattr(value, "tolist"):  # which NumPy's and torch's values have
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()
