"""Hands a new Python process over to the fork server, which has the slow libraries imported. See `server.py`.

Python runs this file at start-up, because the tests put its folder on PYTHONPATH.
The process stays as a stand-in: it forwards every signal to the fork, and it ends as the fork ends.
"""

import os
import sys

# The server that takes each module. vLLM's interpreter has one more. Any other program starts as usual.
SERVERS = {
    "trainer": "torch",
    "trainer.lab": "torch",
    "trainer.weights.merge": "torch",
    "trainer.weights.convert": "torch",
    "inference.embedded": "torch",
    "torch.distributed.run": "torch",
    "support.training": "torch",
    "support.four_ranks": "torch",
    "orchestrator": "tokenizer",
    "orchestrator.evals": "tokenizer",
    "orchestrator.answering": "tokenizer",
    "orchestrator.prompt_search": "tokenizer",
    "rl.trying.session": "launcher",
    "orchestrator.sft": "tokenizer",
    "orchestrator.worker": "verifiers",
    "rl": "launcher",
}


def hand_over(socket_path, arguments):
    import json
    import signal
    import socket

    inherited = [number for number in range(256) if is_inherited(number)]
    request = {
        "arguments": arguments,
        "descriptors": inherited,
        "variables": dict(os.environ),
        "directory": os.getcwd(),
        "path": sys.path,
    }
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(socket_path)
        socket.send_fds(server, [b"."], inherited)
        server.sendall(json.dumps(request).encode() + b"\n")
        answers = server.makefile()
        pid = int(answers.readline())
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGABRT, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda number, _: forward(pid, number))
        status = int(answers.readline() or 1)  # an error here would start the program a second time
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def is_inherited(descriptor):
    try:
        return os.get_inheritable(descriptor)
    except OSError:
        return False


def forward(pid, number):
    try:  # noqa: SIM105 (importing contextlib would slow every Python process)
        os.kill(pid, number)
    except ProcessLookupError:
        pass


def choose_server(arguments):
    """`arguments` are a module and its own, or "-c" and its own."""
    prefix = os.path.realpath(sys.prefix)
    if prefix == os.environ["FORKSERVER_VLLM_PREFIX"]:
        is_vllms = arguments[0] == "tercet_vllm" or arguments[-1] == "--multiprocessing-fork"
        module, server = "vllm", "vllm" if is_vllms else None
    else:
        module = arguments[1] if arguments[0] == "rl_core.start" else arguments[0]
        server = SERVERS.get(module) if prefix == os.environ["FORKSERVER_PREFIX"] else None
    return None if module in os.environ.get("FORKSERVER_SKIPS", "").split() else server


def main():
    arguments = [word for word in sys.orig_argv[1:2] if word != "-P"] + sys.orig_argv[2:]
    if os.environ.get("FORKSERVER") and arguments[:1] in (["-m"], ["-c"]):
        arguments = arguments[1:] if arguments[0] == "-m" else arguments
        if server := choose_server(arguments):
            hand_over(f"{os.environ['FORKSERVER']}/{server}", arguments)


main()
