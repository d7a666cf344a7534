"""The text of `rl --help`, with every key from the schema."""

import json
import textwrap
from itertools import groupby

from rl_core.config.keys import all_fields, dotted

USAGE = """\
Tercet trains language models with asynchronous reinforcement learning.

  rl @ FILE [@ FILE ...] [--key value ...]      train
  rl @ FILE --dry-run                           start everything, score a few rollouts, and train nothing
  rl @ FILE --resume | rl --resume RUN          continue from the newest checkpoint
  rl @ FILE --resume-if-any                     continue if output_dir holds a run, and otherwise begin
  rl sft @ FILE                                 fine-tune on the examples that [sft] names; takes the same flags
  rl setup                                      write example configs and an environment here
  rl submit @ FILE                              train in the background, when the devices are free
  rl list | status ID | logs ID [-f] | stop ID  see or stop jobs; and: rl download ID --output DIR
  rl ui                                         the web page: curves, rollouts, and new runs
  rl export RUN --output DIR [--merge]          write an adapter or a standalone model: rl export --help
  rl eval ENV -m MODEL                          measure a model, and say whether RL can learn: rl eval --help
  rl env init NAME | rl env install OWNER/NAME  write or install an environment
  rl plan @ FILE [--gpus N --gpu-memory GIB]    show how the devices would be used, and whether the run fits
  rl doctor [@ FILE] [--full]                   check the driver, the compiler, memory and disk, and name the cures
  rl loss check NAME | rl loss replay RUN       try a loss, with no model: rl loss --help
  rl compare @ FILE --vary KEY=A,B              train each setting on the same seeds, and compare them
  rl orchestrator | trainer | inference @ FILE  one service alone, for several machines: rl trainer --help
  rl k8s @ FILE                                 print Kubernetes manifests. With [slurm], `rl @` submits a job
  rl config @ FILE [--key value ...] [--json]   print the resolved config, without training
  rl --version

Later files win over earlier ones, then RL_* variables, then flags. One key, three ways:

  [sampling]
  max_tokens = 64        RL_SAMPLING__MAX_TOKENS=64        --sampling.max-tokens 64

A number picks an entry of a list: --env.0.args.data_dir DIR
Exit status: 0 done, 2 bad input, 1 failed or was stopped while running.
"""
INDENT = 38


def help_text() -> str:
    lines = [USAGE]
    for table, fields in groupby(all_fields(), lambda item: item[0][:-1]):
        title = f"[[{dotted(table[:-1])}]]" if table[-1:] == ("0",) else f"[{dotted(table)}]" if table else "Top level"
        lines.append(title)
        for key, field in fields:
            default = "" if field.default in (None, [], {}) else f" = {json.dumps(field.default, default=str)}"
            head = f"  {key[-1]}{' (required)' if field.is_required() else default}  ".ljust(INDENT)
            text = field.description or ""
            lines.append(textwrap.fill(text, 118, initial_indent=head, subsequent_indent=" " * INDENT))
        lines.append("")
    return "\n".join(lines).rstrip()
