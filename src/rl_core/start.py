"""`python -m rl_core.start MODULE ARGS` runs a service with the garbage collector off until `run_service`.

Importing torch and transformers makes a million lasting objects, and searching them takes a quarter of the time.
"""

import faulthandler
import gc
import runpy
import signal
import sys

if __name__ == "__main__":
    faulthandler.register(signal.SIGUSR1)  # the watchdog asks for the stacks
    gc.disable()
    module = sys.argv.pop(1)
    runpy.run_module(module, run_name="__main__", alter_sys=True)
