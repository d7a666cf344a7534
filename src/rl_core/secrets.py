"""This module keeps credentials out of all that a run stores or shows. Each becomes its name: [OPENAI_API_KEY].

A credential is a long value under a name such as MY_API_KEY, wherever it came from, or a password in a URL.
A stored config holds ${secret:NAME} in place of a variable's value, and the variable is read again at each start.
What must be hidden is kept in environment variables, so that child processes hide it too.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

NAMES = "TERCET_SECRETS"  # this variable lists the names of the variables that env_file and the web page have set
LITERAL_PREFIX = "TERCET_LITERAL_"  # a variable named so holds a credential that was typed into the config

MIN_LENGTH = 8  # of a credential
MIN_LISTED_LENGTH = 5  # of a credential whose variable is listed in TERCET_SECRETS
MAX_WORD_LENGTH = 11  # of an ordinary word

# These two search a name that has been split into words in lower case, such as "my api key".
SECRET_NAME = re.compile(
    r"""\b(
        secrets? | (pg)?password | passwd | passphrase | credentials?
        | (api|access|private) [ ]? keys?
        | token$                            # as the last word, so not TOKEN_LIMIT
    )\b""",
    re.VERBOSE,
)
# These words also name things that are no secret, as in SORT_KEY and AUTH_MODE.
MAYBE_SECRET_NAME = re.compile(r"\b(keys?|tokens?|auth|authorization|pass|pwd|pat|cookie)\b")
POINTER_WORDS = {"file", "path", "dir", "sock", "url", "var", "name"}  # a name that ends so says where a secret is

ORDINARY_SETTING = re.compile(
    r"""
    (?=.{1,24}$) [A-Za-z]+ ([_.-][A-Za-z]+)+    # a few joined words, such as created_at
    | [a-z]{1,15}                               # one word
    | \d{1,11}                                  # a count
    """,
    re.VERBOSE,
)
RANDOM_LETTERS_AND_DIGITS = re.compile(
    r"""
    (?=[A-Za-z]*\d)     # it has a digit
    (?=\d*[A-Za-z])     # and a letter
    [A-Za-z\d]{16,}
    """,
    re.VERBOSE,
)
RANDOM_MIXED_CASE = re.compile(
    r"""
    (?=\w*[a-z])        # it has a small letter
    (?=\w*[A-Z])        # and a capital
    [A-Za-z]{24,}
    """,
    re.VERBOSE,
)
URL_PASSWORD = re.compile(
    r"""
    (?<=://)
    (?P<user> [^/\s:@]{0,200} ) :
    (?P<password>
        [^/\s]{1,500}                   # without a slash, it may hold an @
        | (?!\d*/) [^\s@"']{1,200}      # with one, it must not look like a port and a path
    )
    (?=@)
    """,
    re.VERBOSE,
)
REFERENCE = re.compile(r"\$\{secret:(?P<name>\w+)\}")
VARIABLE_NAME = re.compile(r"[A-Za-z_]\w{0,199}", re.ASCII)
CAMEL_CASE_BOUNDARY = re.compile("(?<=[a-z])(?=[A-Z])")

Value = TypeVar("Value")  # a string, or lists and tables with strings in them


class Credential(NamedTuple):
    name: str  # of its variable, or of its key in the config
    value: str


def redact(value: Value) -> Value:
    """Hides the user's credentials, and the password of any URL, in a string or in lists and tables of them."""
    return _map_strings(_without_url_passwords, redact_variables(value))


def redact_variables(value: Value) -> Value:
    """Hides only what is known to be a credential of this user's."""
    spellings = _spellings(_secret_variables())
    if not spellings:
        return value

    def replace_spellings(text: str) -> str:
        for name, spelling in spellings:
            text = text.replace(spelling, f"[{name.removeprefix(LITERAL_PREFIX)}]")
        return text

    return _map_strings(replace_spellings, value)


def by_name(value: Value) -> Value:
    """Puts ${secret:NAME} wherever the value of a secret variable stands."""
    variables = [variable for variable in _secret_variables() if not variable.name.startswith(LITERAL_PREFIX)]
    variables.sort(key=lambda variable: -len(variable.value))  # longest first, since one may contain another

    def replace_values(text: str) -> str:
        for name, secret in variables:
            text = text.replace(secret, f"${{secret:{name}}}")
        return text

    return _map_strings(replace_values, value)


def by_value(value: Value) -> Value:
    """Undoes `by_name`, for the variables that are set."""

    def look_up(reference: re.Match[str]) -> str:
        return os.environ.get(reference["name"], reference.group())

    return _map_strings(lambda text: REFERENCE.sub(look_up, text), value)


def literals(value: Any, key: str = "") -> Iterator[Credential]:
    """Yields the credentials that are typed into a table, each with its key."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from literals(inner, name)
    elif isinstance(value, list):
        for inner in value:
            yield from literals(inner, key)
    elif isinstance(value, str):
        if is_credential(key, value) and value not in os.environ:  # that would be a variable's name
            yield Credential(key, value)
        for match in URL_PASSWORD.finditer(value):
            if not REFERENCE.match(match["password"]):
                yield Credential("password", match["password"])


def without_literals(table: Value) -> Value:
    """Returns a copy of a config's table that may be passed on, since no credential is typed into it."""
    credentials = [literal for literal in literals(table) if is_credential(literal.name, literal.value)]

    def replace_literal(text: str) -> str:
        for key, secret in credentials:
            if text == secret:
                return f"[{key}]"
        return _without_url_passwords(text)

    return _map_strings(replace_literal, table)


def hide(names: Iterable[str]) -> None:
    """Hides any random-looking value of these variables from now on, in this process and in those that it starts."""
    listed = " ".join([*os.environ.get(NAMES, "").split(), *names])
    if listed:
        os.environ[NAMES] = listed


def hide_value(key: str, secret: str) -> None:
    """Shows the secret as [key] from now on, in this process and in those that it starts."""
    name = LITERAL_PREFIX + re.sub(r"\W", "_", key)
    while os.environ.setdefault(name, secret) != secret:  # another secret has the same key
        name += "_"


def hide_in_config(table: Any) -> None:
    """Hides the credentials that are typed into a config, and those of the variables that it names as keys."""
    for key, secret in literals(table):
        hide_value(key, secret)
    for name in re.findall(r'key_var": "(\w+)"', json.dumps(table)):
        hide_value("api_key", os.environ.get(name, ""))


def is_credential(name: str, value: str, min_length: int = MIN_LENGTH) -> bool:
    """Tells from a name and its value whether the value is a credential."""
    if len(value) < min_length or _is_ordinary_word(value) or _is_tag(value) or REFERENCE.search(value):
        return False
    words = _words_of(name)
    if words[-1] in POINTER_WORDS:
        return False
    phrase = " ".join(words)
    if SECRET_NAME.search(phrase):
        return True
    return bool(MAYBE_SECRET_NAME.search(phrase)) and not ORDINARY_SETTING.fullmatch(value)


def is_variable_name(text: str) -> bool:
    """Tells a variable's name from a key that was pasted in its place."""
    if not VARIABLE_NAME.fullmatch(text):
        return False
    if RANDOM_LETTERS_AND_DIGITS.search(text) or RANDOM_MIXED_CASE.search(text):
        return False
    return redact(text) == text


def _words_of(name: str) -> list[str]:
    """Splits both MY_API_KEY_2 and myApiKey into "my", "api" and "key"."""
    snake_case = CAMEL_CASE_BOUNDARY.sub("_", name).lower()
    return re.split(r"[\W_\d]+", snake_case.strip("_0123456789"))


def _is_ordinary_word(value: str) -> bool:
    after_initial = value[1:]
    is_in_one_case = after_initial in (after_initial.lower(), after_initial.upper())
    return value.isalpha() and len(value) <= MAX_WORD_LENGTH and is_in_one_case


def _is_tag(value: str) -> bool:
    """Tells whether the value looks like <eos> or [PAD]."""
    first_and_last = value[:1] + value[-1:]
    return first_and_last in ("<>", "[]")


def _without_url_passwords(text: str) -> str:
    return URL_PASSWORD.sub(_mask_password, text)


def _mask_password(match: re.Match[str]) -> str:
    if REFERENCE.match(match["password"]):
        return match.group()
    return f"{match['user']}:[password]"


def _map_strings(function: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, str):
        return function(value)
    if isinstance(value, dict):
        return {key: _map_strings(function, inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_map_strings(function, inner) for inner in value]
    return value


def _secret_variables() -> tuple[Credential, ...]:
    return _find_secrets(tuple(os.environ.items()))


@lru_cache(maxsize=1)
def _find_secrets(variables: tuple[tuple[str, str], ...]) -> tuple[Credential, ...]:
    listed = dict(variables).get(NAMES, "").split()
    credentials = []
    for name, value in variables:
        value = value.strip()
        if name != NAMES and _is_secret_variable(name, value, is_listed=name in listed):
            credentials.append(Credential(name, value))
    return tuple(credentials)


def _is_secret_variable(name: str, value: str, is_listed: bool) -> bool:
    if URL_PASSWORD.search(value):
        return True
    if value.startswith("/") and os.path.exists(value):
        return False
    if is_listed:
        return is_credential(name, value, MIN_LISTED_LENGTH) or bool(RANDOM_LETTERS_AND_DIGITS.search(value))
    return is_credential(name, value)


@lru_cache(maxsize=1)
def _spellings(variables: tuple[Credential, ...]) -> list[Credential]:
    """Returns each secret as it is, as `repr` writes it and as JSON does, in the order in which to replace them."""
    spellings = set()
    for name, value in variables:
        for secret in _secret_parts(value):
            if is_credential("password", secret, MIN_LISTED_LENGTH):
                spellings.add(Credential(name, secret))
                spellings.add(Credential(name, repr(secret)[1:-1]))  # without the quotes
                spellings.add(Credential(name, json.dumps(secret)[1:-1]))
    return sorted(spellings, key=_replacement_order)


def _secret_parts(value: str) -> list[str]:
    """Returns the passwords of a URL, or else each line of the value, since logs are redacted line by line."""
    passwords = [match["password"] for match in URL_PASSWORD.finditer(value)]
    return passwords or [line.strip() for line in value.splitlines()]


def _replacement_order(spelling: Credential) -> tuple[int, bool, str, str]:
    """Puts the longest first, since one may contain another. Of two names for one secret, the user's own wins."""
    return -len(spelling.value), spelling.name.startswith(LITERAL_PREFIX), spelling.value, spelling.name
