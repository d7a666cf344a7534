"""Keeps credentials out of all that a run stores or shows. Each becomes its name, as in [OPENAI_API_KEY].

A credential is a long value under a name such as MY_API_KEY, wherever it came from, or a password in a URL.
A stored config holds ${secret:NAME} in place of a variable's value, and the variable is read again at each start.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, TypeVar

NAMES = "TERCET_SECRETS"  # the variable that lists those of env_file and of the page
LITERAL = "TERCET_LITERAL_"  # starts the name of a variable that holds a credential which was typed into the config
MIN_LENGTH, MIN_LISTED_LENGTH, LONGEST_WORD = 8, 5, 11
SECRET_NAME = re.compile(
    r"\b(secrets?|(pg)?password|passwd|passphrase|credentials?|(api|access|private) ?keys?|token$)\b"
)
# These words also name things that are no secret, as in SORT_KEY and AUTH_MODE.
MAYBE_SECRET_NAME = re.compile(r"\b(keys?|tokens?|auth|authorization|pass|pwd|pat|cookie)\b")
SETTING = re.compile(r"(?=.{1,24}$)[A-Za-z]+([_.-][A-Za-z]+)+|[a-z]{1,15}|\d{1,11}")  # such as created_at, or a count
POINTER_WORDS = {"file", "path", "dir", "sock", "url", "var", "name"}  # a name that ends so says where a secret is
RANDOM = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{16,}")
URL_PASSWORD = re.compile(r"(?<=://)([^/\s:@]{0,200}:)([^/\s]{1,500}|(?!\d*/)[^\s@\"']{1,200})(?=@)")
REFERENCE = re.compile(r"\$\{secret:(\w+)\}")

Value = TypeVar("Value")


def is_credential(name: str, value: str, min_length: int = MIN_LENGTH) -> bool:
    """An ordinary word never is one, and neither is a tag such as <eos>."""
    words = re.split(r"[\W_\d]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower().strip("_0123456789"))
    is_word = value.isalpha() and len(value) <= LONGEST_WORD and value[1:] in (value[1:].lower(), value[1:].upper())
    is_tag = value[:1] + value[-1:] in ("<>", "[]")
    if len(value) < min_length or is_word or is_tag or REFERENCE.search(value) or words[-1] in POINTER_WORDS:
        return False
    spaced = " ".join(words)
    return bool(SECRET_NAME.search(spaced) or (MAYBE_SECRET_NAME.search(spaced) and not SETTING.fullmatch(value)))


def is_variable_name(text: str) -> bool:
    """False for a key that was pasted where its variable's name belongs."""
    return bool(re.fullmatch(r"[A-Za-z_]\w{0,199}", text, re.ASCII)) and not (
        RANDOM.search(text) or re.search(r"(?=\w*[a-z])(?=\w*[A-Z])[A-Za-z]{24,}", text) or redact(text) != text
    )


def redact(value: Value) -> Value:
    """Takes text, or lists and tables with text in them."""
    return _map_texts(_without_url_passwords, redact_variables(value))


def redact_variables(value: Value) -> Value:
    """Hides only what is known to be a credential of this user's."""
    forms = _written_forms(_secret_variables())

    def clean(text: str) -> str:
        for form, name in forms:
            text = text.replace(form, f"[{name.removeprefix(LITERAL)}]")
        return text

    return _map_texts(clean, value) if forms else value


def by_name(value: Value) -> Value:
    """Puts ${secret:NAME} where the value of a secret variable stands."""
    variables = sorted(_secret_variables(), key=lambda pair: -len(pair[1]))

    def clean(text: str) -> str:
        for name, secret in variables:
            text = text if name.startswith(LITERAL) else text.replace(secret, f"${{secret:{name}}}")
        return text

    return _map_texts(clean, value)


def by_value(value: Value) -> Value:
    """Undoes `by_name`, for the variables that are set."""
    return _map_texts(lambda text: REFERENCE.sub(lambda found: os.environ.get(found[1], found[0]), text), value)


def literals(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yields the credentials that are typed into a table, each with its key."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from literals(inner, name)
    elif isinstance(value, list):
        for inner in value:
            yield from literals(inner, key)
    elif isinstance(value, str):
        if is_credential(key, value) and value not in os.environ:  # that would be a variable's name
            yield key, value
        yield from (("password", found[2]) for found in URL_PASSWORD.finditer(value) if not REFERENCE.match(found[2]))


def without_literals(table: Value) -> Value:
    """For a copy of the config that may be passed on."""
    found = [(key, secret) for key, secret in literals(table) if is_credential(key, secret)]

    def clean(text: str) -> str:
        return next((f"[{key}]" for key, secret in found if text == secret), _without_url_passwords(text))

    return _map_texts(clean, table)


def hide(names: Iterable[str]) -> None:
    """From now on, in this process and those that it starts, a random value is hidden under these names too."""
    if known := " ".join([*os.environ.get(NAMES, "").split(), *names]):
        os.environ[NAMES] = known


def hide_value(key: str, secret: str) -> None:
    """From now on, in this process and those that it starts, it is shown as [key]."""
    name = LITERAL + re.sub(r"\W", "_", key)
    while os.environ.setdefault(name, secret) != secret:
        name += "_"


def hide_in_config(table: Any) -> None:
    """Hides the credentials that are typed into a config, and those of the variables that it names as keys."""
    for key, secret in literals(table):
        hide_value(key, secret)
    for name in re.findall(r'key_var": "(\w+)"', json.dumps(table)):
        hide_value("api_key", os.environ.get(name, ""))


def _without_url_passwords(text: str) -> str:
    return URL_PASSWORD.sub(lambda found: found[0] if REFERENCE.match(found[2]) else f"{found[1]}[password]", text)


def _map_texts(function: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, str):
        return function(value)
    if isinstance(value, dict):
        return {key: _map_texts(function, inner) for key, inner in value.items()}
    return [_map_texts(function, inner) for inner in value] if isinstance(value, list) else value


def _secret_variables() -> tuple[tuple[str, str], ...]:
    return _find_secrets(tuple(os.environ.items()))


@lru_cache(maxsize=1)
def _find_secrets(variables: tuple[tuple[str, str], ...]) -> tuple[tuple[str, str], ...]:
    listed = dict(variables).get(NAMES, "").split()

    def is_secret(name: str, value: str) -> bool:
        is_path = value.startswith("/") and os.path.exists(value)
        looks_secret = is_credential(name, value)
        if name in listed:
            looks_secret = is_credential(name, value, MIN_LISTED_LENGTH) or bool(RANDOM.search(value))
        return bool(URL_PASSWORD.search(value) or (looks_secret and not is_path))

    return tuple((name, value.strip()) for name, value in variables if name != NAMES and is_secret(name, value.strip()))


@lru_cache(maxsize=1)
def _written_forms(variables: tuple[tuple[str, str], ...]) -> list[tuple[str, str]]:
    """Longest first, since one may contain another. Logs are cleaned by the line, so values are too."""
    found = set()
    for name, value in variables:
        passwords = [each[2] for each in URL_PASSWORD.finditer(value)]
        for text in passwords or map(str.strip, value.splitlines()):
            if is_credential("password", text, MIN_LISTED_LENGTH):
                found |= {(form, name) for form in (text, repr(text)[1:-1], json.dumps(text)[1:-1])}
    return sorted(found, key=lambda pair: (-len(pair[0]), pair[1].startswith(LITERAL), pair))
