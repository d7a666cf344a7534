"""Defines the `rl` command. Each subcommand reads its arguments, calls one function, and prints the result.

To add a command, write a click command in a module under commands/, and list it in `main.COMMANDS`.
"""
