"""Starts the tests' processes by forking one that has imported torch, transformers, verifiers or vLLM.

Those imports take nine tenths of a short run. A fork gets the arguments, variables, directory and open files of the
process that it replaces, and imports Tercet's own code afresh. It has another parent and another session, so a test
of orphans, of ports or of what is imported uses the `fresh_processes` fixture instead, or names the modules that must
start afresh in the variable FORKSERVER_SKIPS.

The arguments are the folder for the sockets, and the servers' names. The servers end when their standard input closes.
"""

import atexit
import fcntl
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress

COMMON = ["aiohttp", "aiohttp.web", "filelock", "msgspec", "psutil", "pydantic_settings", "tomli_w", "zmq.asyncio"]
LIBRARIES = {
    "launcher": ["huggingface_hub._snapshot_download", "numpy", "rich.live", "rich.table", "safetensors"],
    "tokenizer": ["jinja2", "transformers.models.auto.tokenization_auto"],
    "verifiers": ["datasets", "verifiers", "verifiers.envs.tool_env"],
    "torch": [
        "accelerate",
        "peft",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.run",
        "transformers.models.llama.modeling_llama",
    ],
    "vllm": [
        "vllm.entrypoints.launchers.api_server.entry",
        "vllm.model_executor.models.llama",
        "vllm.v1.engine.core",
        "vllm.v1.worker.cpu_worker",
    ],
}


def serve(name, listener):
    """Returns in each fork, with its connection. The imports wait for the first request."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    imported = False
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        if not imported:
            import_libraries(name)
            imported = True
        connection = listener.accept()[0]
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()
    os._exit(0)


def import_libraries(name):
    gc.disable()
    if name == "tokenizer":  # the orchestrator hides torch from transformers in the same way
        os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
        sys.modules["torch"] = None
    for library in LIBRARIES[name] if name == "vllm" else COMMON + LIBRARIES[name]:
        importlib.import_module(library)
    if name == "tokenizer":
        del sys.modules["torch"]
    gc.freeze()
    gc.enable()


def report_on(pid, connection):
    """Tells the stand-in how the program ended, or kills the program if the stand-in ends first."""
    with suppress(OSError):
        connection.sendall(f"{pid}\n".encode())
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if select.select([connection], [], [], 0.02)[0]:
            os.kill(pid, signal.SIGKILL)
    with suppress(OSError):
        connection.sendall(f"{os.waitstatus_to_exitcode(ended[1])}\n".encode())
    os._exit(0)


def become(request, received):
    """Takes on the state of the stand-in."""
    os.setsid()  # a run ends whole process groups, and must not end another test's forks
    out_of_the_way = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, 256) for descriptor in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(out_of_the_way, request["descriptors"], strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(request["directory"])
    os.environ.clear()
    os.environ.update(request["variables"])
    sys.dont_write_bytecode = bool(os.environ.get("PYTHONDONTWRITEBYTECODE"))
    sys.path[:], sys.argv[:] = request["path"], request["arguments"]
    signal.signal(signal.SIGINT, signal.default_int_handler)


def run(module):
    """Ends as Python would, but does not spend a second on taking the libraries apart."""
    status = 0
    try:
        if module == "-c":
            exec(sys.argv.pop(1), {})
        else:
            runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as stop:
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
        status = 1 if isinstance(stop.code, str) else int(stop.code or 0)
    except BaseException:
        traceback.print_exc()
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    os._exit(status)  # the streams are unbuffered


def main(folder, *names):
    for name in names:
        listener = socket.create_server(f"{folder}/{name}", family=socket.AF_UNIX)
        if os.fork() == 0:
            break
        listener.close()
    else:
        return
    os.dup2(2, 1)  # the tests wait for the end of the output, as the sign that every socket is there
    connection = serve(name, listener)
    received = socket.recv_fds(connection, 1, 256)[1]
    with connection.makefile() as lines:
        request = json.loads(lines.readline())
    if pid := os.fork():
        for descriptor in received:
            os.close(descriptor)
        report_on(pid, connection)
    connection.close()
    become(request, received)
    run(request["arguments"][0])


if __name__ == "__main__":
    main(*sys.argv[1:])
