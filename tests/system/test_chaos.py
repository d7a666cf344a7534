import subprocess
import sys

from support.runs import ROOT


def test_a_short_run_of_chaos_loses_nothing(fresh_processes):
    done = subprocess.run([sys.executable, ROOT / "scripts/chaos", "--short", "--stall-timeout", "20"], text=True)
    assert done.returncode == 0
