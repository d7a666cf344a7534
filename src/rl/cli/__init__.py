"""The `rl` command and its subcommands. Each reads its arguments, calls one function, and prints the result."""
