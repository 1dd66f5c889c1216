"""`snakelm chat` on a terminal or a pipe: a line in, and an answer out as it comes."""

import io
import sys
from collections.abc import Iterator
from contextlib import closing, suppress

from pipeline.errors import UserError
from pipeline.generation.conversation import Conversation

# A model can write escape sequences, which a terminal would obey.
_NO_CONTROLS = dict.fromkeys(code for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t")


def _lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    if not sys.stdin.isatty():
        yield from (line.removeprefix("\ufeff") for line in sys.stdin)
        return
    with suppress(ImportError):
        import readline  # noqa: F401  It gives `input` editing and a history.
    print("/reset forgets the conversation. /exit or Ctrl-D ends it.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            yield input("> ")
    print()


def converse(conversation: Conversation) -> None:
    for line in filter(None, map(str.strip, _lines())):
        if line in ("/exit", "/quit"):
            return
        if line == "/reset":
            conversation.reset()
            continue
        try:
            with closing(conversation.stream(line)) as pieces:
                for piece in pieces:
                    print(piece.translate(_NO_CONTROLS), end="", flush=True)
        except (KeyboardInterrupt, UserError) as error:
            if not sys.stdin.isatty():
                raise
            print(error, end="", file=sys.stderr)  # Ctrl-C ends only the answer.
        print(flush=True)
