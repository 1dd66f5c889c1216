"""What every reader yields, and the limits that they all keep."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

MAX_RECORD_CHARS = 64 * 2**20
MAX_NESTING = 100
MAX_EXPANSION = 300
"""Of decompressed to compressed size, beyond the first `MAX_RECORD_CHARS` bytes. Text reaches about 5."""


def most_unpacked(size: int) -> int:
    """The bytes that a compressed file or an archive of this size may give."""
    return MAX_RECORD_CHARS + MAX_EXPANSION * size


class SkippedError(Exception):
    """A whole file has no text to read. The message is the reason that is counted."""


@dataclass(slots=True)
class Record:
    place: str
    """What follows the file's name in a message: `:12` for a line, or ` row 12`."""
    value: Any
    """Plain text, a record's columns, or a `MalformedError` or `DroppedError`."""
    continues: bool = False
    """The next record is more of the same plain text."""
    faults: dict[str, str] | None = None
    """By column, why its cell has no value. The record is dropped for that reason if it needs the column."""


@dataclass(frozen=True)
class Origin:
    """One file's records, or one sheet's."""

    name: str
    """As stored with each document: no absolute path."""
    shown: str
    """As messages name it."""
    records: Iterator[Record]
    format: str
    plain: bool = False
    """The records are plain text."""
