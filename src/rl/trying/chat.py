"""Holds a conversation with a served model, in the terminal."""

import sys
from collections.abc import Iterator
from contextlib import suppress

from rl.console import printable
from rl.printing import print_warning
from rl.trying.session import Answer, Message, Session
from rl_core.errors import InputError

GREETING = "Type a message. /new begins again, and Ctrl-D ends."


def chat(session: Session) -> None:
    print("loading the model...", file=sys.stderr)
    session.wait_until_up()
    print(GREETING, file=sys.stderr)
    conversation: list[Message] = []
    for line in _typed_lines():
        if line == "/new":
            conversation = []
            continue
        question = {"role": "user", "content": line}
        try:
            answer = session.ask([*conversation, question])
        except InputError as error:
            print_warning(f"{error}. /new begins again.")
            continue
        except KeyboardInterrupt:
            print("cancelled", file=sys.stderr)
            continue
        conversation += [question, *answer.messages]
        _show(answer)


def _typed_lines() -> Iterator[str]:
    sys.stdin.reconfigure(errors="replace")  # type: ignore[union-attr]
    if sys.stdin.isatty():
        import readline  # noqa: F401 (importing it gives `input` its editing keys and history)
    with suppress(EOFError):
        while (line := input("> " if sys.stdin.isatty() else "").strip()) not in ("/exit", "/quit"):
            if line:
                yield line


def _show(answer: Answer) -> None:
    for message in answer.messages:
        lines = []
        if message.get("reasoning_content") and "</think>" not in message["content"]:
            lines.append(f"[thinking] {message['reasoning_content']}")
        if message["content"]:
            label = "" if message["role"] == "assistant" else f"[{message['role']}] "
            lines.append(f"{label}{message['content']}")
        for call in message.get("tool_calls") or []:
            lines.append(f"[call] {call['function']['name']}({call['function']['arguments']})")
        print(printable("\n".join(lines).expandtabs()), flush=True)
    if answer.is_cut_off:
        print("(cut off: raise --sampling.max-tokens)", file=sys.stderr)
