"""A worker is the process that runs one environment. It needs only verifiers, so it also runs under other interpreters.

`__main__` loads the environment, and `server` then takes the orchestrator's messages. A runner, from `classic/` or
`taskset/`, rolls out and scores each group. It holds no model: each of its model calls goes back to the orchestrator.
"""
