"""Rehearsals of the CUDA path on a machine without a GPU. Each is a program that runs over a stand-in driver."""

import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

from rl.models.start import describe_start
from rl.planning.devices import Gpu, Machine
from rl.planning.memory import GIB
from rl.planning.placement import place
from rl_core.config.load import load_config

HERE = Path(__file__).parent


def rehearse(program, cases, folder):
    """Runs a program on each of the named cases. Returns the result of each, or its traceback under "error"."""
    for library in ("libcuda.so.1", "libnvidia-ml.so.1"):
        build = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{library}", HERE / "driver.c", "-o", folder / library]
        subprocess.run(build, check=True)
    variables = {
        "LD_PRELOAD": str(folder / "libcuda.so.1"),
        "LD_LIBRARY_PATH": str(folder),
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, "-P", "-m", f"support.rehearsal.{program}", json.dumps(cases), folder / "results.json"]
    subprocess.run(command, env=os.environ | variables, check=True)
    return json.loads((folder / "results.json").read_bytes())


def run_cases(function):
    """The main function of such a program."""
    results = {}
    for name, case in json.loads(sys.argv[1]).items():
        try:
            results[name] = function(**case)
        except (Exception, SystemExit):
            results[name] = {"error": traceback.format_exc()}
    Path(sys.argv[2]).write_text(json.dumps(results))


def plan(arguments, gpus, gib, role, capability=89):
    """The config that `rl` would read from these arguments, its model, and its placement on such GPUs."""
    config, model = describe_start(load_config(arguments).config)
    cards = [Gpu(index, "", "", gib * GIB, gib * GIB, divmod(capability, 10)) for index in range(gpus)]
    placement = place(config, Machine(cards, 16, 512 * GIB), model, role if config.machines else "both")
    assert not placement.shortage, placement.shortage
    return config, model, placement
