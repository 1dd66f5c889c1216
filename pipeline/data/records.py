"""What the sources, formats and schemas share: the record, the ways to leave data out, and the size limits."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

MAX_RECORD_CHARS = 64 * 2**20
MAX_NESTING = 100
MAX_EXPANSION = 300
"""The largest compression ratio that is accepted, to stop decompression bombs. Ordinary text reaches about 5."""
NAMES_SHOWN = 3
TEXT_SCHEMAS = ("text", "validation", "benchmark")
"""The target schemas whose examples are texts, so that any file can be read as them. The others need records."""


def max_decompressed_bytes(compressed_bytes: int) -> int:
    return MAX_RECORD_CHARS + MAX_EXPANSION * compressed_bytes


class SkippedError(Exception):
    """A whole file has no text to read. The message is the reason under which it is counted."""


class DroppedError(Exception):
    """A valid record must not be trained on. The message is the reason under which it is counted."""


class JsonNumber(float):
    """A JSON number that remembers how the file spells it, so that the answer `3.10` is not trained as `3.1`."""

    __slots__ = ("spelling",)

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


@dataclass(slots=True)
class Record:
    location: str
    """What follows the file's name in a message: `:12` for a line, or ` row 12`."""
    value: Any
    """Plain text, a dictionary of columns, or the `MalformedError` or `DroppedError` that says why there is neither."""
    continues: bool = False
    """Whether the next record holds more of the same plain text."""
    bad_cells: dict[str, str] | None = None
    """For each column whose cell has no usable value, the reason. The record is dropped if it needs that column."""
    cells: dict[str, str] | None = None
    """The columns of a table's row whose value is an error, for a reader that must pass every row on."""

    @property
    def place_in_file(self) -> str:
        """The location in words: `line 12` or `row 12`."""
        return self.location.replace(":", "line ").strip()


@dataclass(frozen=True)
class RecordStream:
    """The records of one file, or of one sheet of a workbook."""

    name: str
    """The name that is stored with each document. It holds no absolute path."""
    display_name: str
    """The name in messages."""
    records: Iterator[Record]
    format: str
    is_plain_text: bool = False


@dataclass
class FileTally:
    """Counts files by a reason, such as why they were skipped, and keeps the first few names for each reason."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[str]] = field(default_factory=dict)

    def add(self, reason: str, name: str) -> None:
        self.counts[reason] += 1
        if self.counts[reason] <= NAMES_SHOWN:
            self.examples.setdefault(reason, []).append(name)

    def names(self, reason: str) -> str:
        return ", ".join(self.examples[reason]) + (", …" if self.counts[reason] > NAMES_SHOWN else "")

    def __str__(self) -> str:
        return "; ".join(f"{count:,} {reason} ({self.names(reason)})" for reason, count in sorted(self.counts.items()))
