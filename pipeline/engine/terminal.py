"""Prints messages to standard error and formats tables, with rich.

Text is shown as it is given. It often quotes the user's data, so rich's markup, emoji codes and highlighting are off.
"""

import sys
import textwrap
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any, TextIO, cast

from rich.console import Console
from rich.table import Table

WARNING = "yellow"
ERROR = "red"
UNLIMITED_WIDTH = 100_000


class _Stderr:
    """Standard error, ignoring failed writes: a run must outlast its terminal, or a reader such as `head`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)

    def write(self, text: str) -> None:
        with suppress(OSError):
            sys.stderr.write(text)

    def flush(self) -> None:
        with suppress(OSError):
            sys.stderr.flush()


def _console(**options: Any) -> Console:
    return Console(markup=False, emoji=False, highlight=False, force_jupyter=False, **options)


def stderr_console() -> Console:
    return _console(file=cast(TextIO, _Stderr()), force_terminal=sys.stderr.isatty())


CONSOLE = stderr_console()


def _wrap(line: str) -> str:
    """Breaks a line at spaces. rich would also cut a long path in two. An indented line, a command, stays whole."""
    if line.startswith(" "):
        return line
    return textwrap.fill(line, CONSOLE.width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)


def show(text: str, style: str | None = None) -> None:
    """Prints above the progress bars. Lines are wrapped on a terminal only. Indent those that the user should copy."""
    if CONSOLE.is_interactive:
        text = "\n".join(map(_wrap, text.split("\n")))
    CONSOLE.print(text, style=style, soft_wrap=True)


def say(message: str, style: str | None = None) -> None:
    """Prints a message that comes from the workflow, and not from one of its jobs."""
    show(f"snakelm: {message}", style)


def table_lines(header: Sequence[str], rows: Iterable[Sequence[str]], right_aligned: Collection[str] = ()) -> list[str]:
    """A plain-text table: the header, then one line per row. No cell is wrapped or cut, so ids can be copied."""
    table = Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(title, justify="right" if title in right_aligned else "left")
    for row in rows:
        table.add_row(*row)
    lines = _console(width=UNLIMITED_WIDTH).render_lines(table, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


def duration(seconds: float) -> str:
    """For example "45 s", "12 min" or "3.5 h"."""
    for unit, size in (("d", 86_400), ("h", 3600)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds / 60:.0f} min" if seconds >= 120 else f"{seconds:.0f} s"
