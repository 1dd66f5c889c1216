"""Standard error: lines that stay, and on a terminal some status lines below them that don't."""

import os
import sys
import textwrap
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

YELLOW = "\x1b[33m"
RED = "\x1b[31m"
_PLAIN = "\x1b[0m"
_CLEAR_TO_LINE_END = "\x1b[K"
_CLEAR_BELOW = "\x1b[J"


def duration(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3600)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds / 60:.0f} min" if seconds >= 120 else f"{seconds:.0f} s"


class Screen:
    """The cursor rests at the start of the status lines.

    So a resized window, the echo of Ctrl-C or the output of another program cannot make it erase a line that stays.
    """

    def __init__(self) -> None:
        self.is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self.has_colour = self.is_terminal and not os.environ.get("NO_COLOR")
        self.has_unicode = (sys.stderr.encoding or "").lower().startswith("utf")
        self._lock = threading.RLock()
        self._has_status = False

    @property
    def _size(self) -> os.terminal_size:
        with suppress(OSError):
            if (size := os.get_terminal_size(sys.stderr.fileno())).columns:
                return size
        return os.terminal_size((80, 24))

    def write(self, text: str) -> None:
        with suppress(OSError):  # A run outlasts its terminal, and a reader such as `head`.
            sys.stderr.write(text)
            sys.stderr.flush()

    @contextmanager
    def cleared(self) -> Iterator[None]:
        """Around writing lines that stay."""
        with self._lock:
            if self._has_status:
                self.write(f"\r{_CLEAR_BELOW}")
                self._has_status = False
            yield

    def _wrapped(self, line: str) -> str:
        """An indented line is something to copy, such as a command, and stays whole."""
        if line.startswith(" "):
            return line
        width = self._size.columns
        return textwrap.fill(line, width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)

    def print(self, text: str, colour: str | None = None) -> None:
        if self.is_terminal:
            text = "\n".join(map(self._wrapped, text.split("\n")))
        with self.cleared():
            self.write(f"{colour}{text}{_PLAIN}\n" if colour and self.has_colour else f"{text}\n")

    def show_status(self, lines: Sequence[Callable[[int], str]]) -> None:
        """Each is given the width that it may take."""
        columns, rows = self._size
        shown = [line(columns - 1)[: columns - 1] for line in lines[: max(1, rows // 2)]]
        with self._lock:
            if shown or self._has_status:
                back_up = f"\x1b[{len(shown) - 1}A" if len(shown) > 1 else ""
                self.write("\r" + f"{_CLEAR_TO_LINE_END}\n".join(shown) + f"{_CLEAR_BELOW}\r{back_up}")
            self._has_status = bool(shown)


SCREEN = Screen()


def say(message: str, colour: str | None = None) -> None:
    SCREEN.print(f"snakelm: {message}", colour)
