"""`python -m rl_core.start MODULE ARGS` runs a service with the garbage collector off until `run_service`.

Importing torch and transformers makes a million lasting objects, and searching them takes a quarter of the time.
"""

import gc
import runpy
import sys

if __name__ == "__main__":
    gc.disable()
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
