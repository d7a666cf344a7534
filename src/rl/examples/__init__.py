"""Holds the files that `rl setup` and `rl env init` copy into a workspace."""

from pathlib import Path

EXAMPLES = Path(__file__).parent
ENV_TEMPLATE = EXAMPLES / "env_template.py"
