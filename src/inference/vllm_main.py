"""Runs vLLM's server, whatever its version. It runs in vLLM's interpreter, as `guard.py` does."""

import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

NEWER_SERVER = "vllm.entrypoints.launchers.api_server.entry"
OLDER_SERVER = "vllm.entrypoints.openai.api_server"
ROUTE_FOR_IMAGES = "--enable-scale-out"  # newer versions need this flag, and older ones refuse it


def main() -> None:
    spec = find_spec("vllm")
    assert spec and spec.origin
    entrypoints = Path(spec.origin).parent / "entrypoints"
    routes = entrypoints / "scale_out/factories.py"
    if routes.exists() and ROUTE_FOR_IMAGES in routes.read_text(encoding="utf-8"):
        sys.argv.insert(1, ROUTE_FOR_IMAGES)
    has_newer_server = (entrypoints / "launchers/api_server/entry.py").exists()
    runpy.run_module(NEWER_SERVER if has_newer_server else OLDER_SERVER, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
