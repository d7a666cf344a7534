"""Takes fingerprints of an environment's source and examples. Scores are comparable only while these stay the same."""

import ast
import hashlib
import sys
import sysconfig
from collections.abc import Collection, Iterable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

FINGERPRINT_LENGTH = 16  # hexadecimal digits
HASH_BYTES = 8  # of each example
TERCET_PACKAGES = ("orchestrator", "rl", "rl_core", "__mp_main__")  # multiprocessing gives the worker that last name


class ExampleText(NamedTuple):
    """Holds one example as text."""

    identity: str  # what makes it the same example as another, even in another environment
    contents: str  # all that it holds


def environment_sources(module: ModuleType, imported_before: Collection[str], with_own_file: bool = True) -> list[str]:
    """Returns the code, without comments, of the environment and of what it has imported, except libraries."""
    environment_package = module.__name__.partition(".")[0]
    files = {module.__file__ or ""} if with_own_file else set()
    for name, imported in list(sys.modules.items()):
        if name in imported_before or not isinstance(imported, ModuleType):
            continue
        file = vars(imported).get("__file__")
        if not file:
            continue
        package = name.partition(".")[0]
        is_users_code = package not in TERCET_PACKAGES and not _is_library(file)
        if package == environment_package or is_users_code:
            files.add(file)
    paths = [Path(file) for file in files if file.endswith(".py") and Path(file).is_file()]
    return sorted(ast.unparse(ast.parse(path.read_bytes())) for path in paths)


def of_texts(texts: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for text in texts:
        digest.update(text.encode(errors="surrogatepass") + b"\0")
    return digest.hexdigest()[:FINGERPRINT_LENGTH]


def of_examples(examples: Iterable[ExampleText]) -> tuple[str, bytes]:
    """Returns one fingerprint of all the examples' contents, and the hashes of their identities end to end."""
    digest = hashlib.sha256()
    hashes = bytearray()
    for example in examples:
        hashes += hashlib.blake2b(example.identity.encode(), digest_size=HASH_BYTES).digest()
        digest.update(example.contents.encode())
    return digest.hexdigest()[:FINGERPRINT_LENGTH], bytes(hashes)


def _is_library(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file or file.startswith(sysconfig.get_path("stdlib"))
