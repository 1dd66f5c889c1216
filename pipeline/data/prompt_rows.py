"""Reads the rows of a file for `snakelm predict`. Every row comes back, with its chat or the reason why it has none."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.config.data import ColumnSettings, Source
from pipeline.data.formats.text_encoding import UNDECODABLE
from pipeline.data.reader import SourceReader
from pipeline.data.records import DroppedError, FileTally, Record, RecordStream, SkippedError
from pipeline.data.schemas.columns import UnknownSchemaError
from pipeline.data.schemas.parser import RecordParser
from pipeline.errors import MalformedError, UserError
from pipeline.tokenization.chat import Chat, Message

SCHEMA = "prompts"
Columns = Mapping[str, Sequence[str]]


class PromptRow(NamedTuple):
    cells: dict[str, Any]
    chat: Chat | str
    """Or the reason why the row cannot be answered."""


def _text_row(text: str, **cells: str) -> PromptRow:
    return PromptRow({**cells, "text": text}, Chat(messages=[Message(role="user", content=text)]))


def _plain_rows(stream: RecordStream, *, by_line: bool) -> Iterator[PromptRow]:
    """A row for each line or else for each document."""
    named = {} if by_line else {"file": stream.name}
    parts: list[str] = []
    try:
        for record in stream.records:
            if isinstance(record.value, Exception):
                yield PromptRow(named, f"{stream.name}{record.location}: {record.value}")
            elif by_line:
                yield from (_text_row(line) for line in re.split(r"\r?\n", record.value) if line.strip())
            elif record.continues:
                parts.append(record.value)
            else:
                yield _text_row("".join([*parts, record.value]), **named)
                parts = []
    except SkippedError as reason:
        yield PromptRow(named, f"{stream.name}: {reason}")


def _row(record: Record, stream: RecordStream, parser: RecordParser) -> PromptRow:
    value = {"text": record.value} if isinstance(record.value, str) else record.value
    cells = value if isinstance(value, dict) else record.cells or {}
    try:
        if isinstance(value, MalformedError | DroppedError):
            raise value
        [chat] = parser.read(value, record.bad_cells)
    except MalformedError as error:
        return PromptRow(cells, f"{stream.name}{record.location}: {error}")
    except DroppedError as reason:
        return PromptRow(cells, f"not read: {reason}")
    cells = {"messages": value} if isinstance(value, list) else cells
    if chat and any(UNDECODABLE.search(message["content"]) for message in chat["messages"]):
        return PromptRow(cells, "the input has bytes that are no text in the file's encoding")
    return PromptRow(cells, chat or "the input is empty")


class PromptRows:
    def __init__(self, source: Source, files: Mapping[str, Path], trained: Sequence[Columns], work: Path) -> None:
        """`trained` has the `columns` of each source of the training chats. The source's own come before those."""
        self._source = source
        self._files = files
        self._work = work
        self._candidates = [source.mapped] if source.mapped else [*trained, {}]
        self.skipped = FileTally()

    def _read_with(self, columns: Columns) -> Iterator[PromptRow]:
        source = self._source.model_copy(update={"columns": ColumnSettings.model_validate(columns)})
        reader = SourceReader(source, SCHEMA, self._work)
        self.skipped = reader.stats.skipped
        for stream in reader.streams(self._files):
            if stream.is_plain_text:
                yield from _plain_rows(stream, by_line=stream.format == "text" and len(self._files) <= 1)
                continue
            parser = RecordParser(SCHEMA, source.mapped, is_table=stream.format in ("csv", "tsv", "xlsx"))
            for record in stream.records:
                try:
                    yield _row(record, stream, parser)
                except UnknownSchemaError as error:
                    problem = str(error).partition(" Say which")[0]
                    remedy = "Name the input with --column."
                    raise UserError(f"{stream.display_name}{record.location}: {problem} {remedy}") from None

    def __iter__(self) -> Iterator[PromptRow]:
        """It takes the first of the candidate columns with which the file's first row can be read."""
        errors = []
        for columns in self._candidates:
            rows = self._read_with(columns)
            try:
                first = list(islice(rows, 1))
            except UserError as error:
                errors.append(error)
            else:
                return chain(first, rows)
        raise errors[0]
