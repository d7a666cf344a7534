"""Fingerprints of an environment's source and examples. Scores are comparable only while these stay the same."""

import ast
import hashlib
import sys
import sysconfig
from collections.abc import Collection, Iterable
from pathlib import Path
from types import ModuleType

LENGTH = 16  # hexadecimal digits
HASH_BYTES = 8  # of each example
TERCETS_OWN = ("orchestrator", "rl", "rl_core", "__mp_main__")  # multiprocessing gives the worker that last name


def own_sources(module: ModuleType, loaded_before: Collection[str]) -> list[str]:
    """Returns the code, without comments, of the environment and of what it has imported, except libraries."""
    package = module.__name__.partition(".")[0]
    files = {module.__file__ or ""}
    for name, each in list(sys.modules.items()):
        if name in loaded_before or not isinstance(each, ModuleType):
            continue
        file, top = vars(each).get("__file__"), name.partition(".")[0]
        if file and (top == package or not (top in TERCETS_OWN or _is_library(file))):
            files.add(file)
    paths = [Path(file) for file in files if file.endswith(".py") and Path(file).is_file()]
    return sorted(ast.unparse(ast.parse(path.read_bytes())) for path in paths)


def of_texts(texts: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for text in texts:
        digest.update(text.encode(errors="surrogatepass") + b"\0")
    return digest.hexdigest()[:LENGTH]


def of_examples(texts: Iterable[tuple[str, str]]) -> tuple[str, bytes]:
    """Takes each example's identity and contents. Returns one fingerprint of all, and a hash of each identity."""
    digest, hashes = hashlib.sha256(), bytearray()
    for identity, contents in texts:
        hashes += hashlib.blake2b(identity.encode(), digest_size=HASH_BYTES).digest()
        digest.update(contents.encode())
    return digest.hexdigest()[:LENGTH], bytes(hashes)


def _is_library(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file or file.startswith(sysconfig.get_path("stdlib"))
