"""Plain text: one document per file, or per stretch between separator lines."""

import re
from collections.abc import Iterator

from pipeline.data.formats.streams import BLOCK, UNDECODED, undecoded
from pipeline.data.records import Record
from pipeline.errors import MalformedError

_BREAKS = (re.compile(r"\n[ \t]*\n+"), re.compile(r"\n"), re.compile(r"[.!?。]\s"), re.compile(r"\s"))


def _fault(line: str) -> MalformedError | None:
    if "\0" in line:
        return MalformedError("has zero bytes, so it is no text")
    found = None if line.isascii() else UNDECODED.search(line)
    return found and MalformedError(undecoded(line, found.start()))


def read_text(lines: Iterator[str], separator: str | None) -> Iterator[Record]:
    """Blank lines around a document are no part of it. A long one arrives in several records, and a bad line alone."""
    held: list[str] = []
    size, start, separator = 0, 0, separator and separator.strip()
    for number, line in enumerate(lines, 1):
        stripped = line.strip()
        if fault := _fault(line):
            yield Record(f":{number}", fault)
        elif stripped == separator:
            if held:
                yield Record(f":{start}", "".join(held).rstrip())
            held, size = [], 0
        elif held or stripped:
            if size > BLOCK and stripped:
                yield Record(f":{start}", "".join(held), continues=True)
                held, size = [], 0
            start = start if held else number
            held.append(line)
            size += len(line)
    if held:
        yield Record(f":{start}", "".join(held).rstrip())


def cut(text: str, size: int) -> list[str]:
    """Pieces of about `size` that join to `text`. They end at a paragraph, or else a line, a sentence or a word."""
    pieces, start = [], 0
    while len(text) - start > 2 * size:
        found = (pattern.search(text, start + size * 3 // 4, start + 2 * size) for pattern in _BREAKS)
        end = next((match.end() for match in found if match), start + size)
        pieces.append(text[start:end])
        start = end
    return [*pieces, text[start:]]
