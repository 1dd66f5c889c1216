"""Plain text: one document per file, or per stretch between separator lines."""

from collections.abc import Iterator

from pipeline.data.formats.compression import BLOCK
from pipeline.data.formats.text_encoding import UNDECODABLE, describe_undecodable
from pipeline.data.records import Record
from pipeline.errors import MalformedError


def _line_error(line: str) -> MalformedError | None:
    if "\0" in line:
        return MalformedError("has zero bytes, so it is not text")
    found = None if line.isascii() else UNDECODABLE.search(line)
    return found and MalformedError(describe_undecodable(line, found.start()))


def read_text(lines: Iterator[str], separator: str | None) -> Iterator[Record]:
    """Yields each document without the blank lines around it.

    A long document comes in several records, and a line that is not valid text as a malformed record of its own.
    """
    held: list[str] = []
    size = 0
    start = 0
    separator = separator and separator.strip()
    for number, line in enumerate(lines, 1):
        stripped = line.strip()
        if error := _line_error(line):
            yield Record(f":{number}", error)
        elif stripped == separator:
            if held:
                yield Record(f":{start}", "".join(held).rstrip())
            held = []
            size = 0
        elif held or stripped:
            if size > BLOCK and stripped:
                yield Record(f":{start}", "".join(held), continues=True)
                held = []
                size = 0
            start = start if held else number
            held.append(line)
            size += len(line)
    if held:
        yield Record(f":{start}", "".join(held).rstrip())
