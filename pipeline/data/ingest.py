"""Reads one source into documents, and accounts for every record."""

import itertools
import logging
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pipeline.config.base import suggestion
from pipeline.config.urls import without_secrets
from pipeline.data.documents import Document
from pipeline.data.formats.text_encoding import describe_undecodable
from pipeline.data.pieces import cut_document, cut_long_documents, join_parts
from pipeline.data.reader import SourceReader
from pipeline.data.records import MAX_RECORD_CHARS, TEXT_SCHEMAS, DroppedError, Record, RecordStream, SkippedError
from pipeline.data.schemas.choices import MixedNumberingError
from pipeline.data.schemas.columns import UnknownSchemaError
from pipeline.data.schemas.fields import Fields, all_text, as_json, has_content, normalize_key, text_length
from pipeline.data.schemas.parser import RecordParser, serialize
from pipeline.data.schemas.problems import may_belong_to_prompt
from pipeline.errors import MalformedError, UserError
from pipeline.tokenization.base import END_OF_TEXT

log = logging.getLogger(__name__)

BYTES_PER_TOKEN = 4
SKIPS_SHOWN = 5
METADATA_SHARE = 0.2
RECORDS_SURVEYED = 5_000


def _checked_size(text: str) -> int:
    if len(text) > 2 * MAX_RECORD_CHARS:
        raise MalformedError(f"exceeds the limit of {MAX_RECORD_CHARS // 2**20} Mi characters")
    try:
        return len(text) if text.isascii() else len(text.encode())
    except UnicodeEncodeError as error:
        raise MalformedError(describe_undecodable(text, error.start)) from None


class Ingest:
    """Turns a reader's records into documents: texts, or the JSON of chats, pairs and other examples."""

    def __init__(self, reader: SourceReader, *, include_reasoning: bool = False) -> None:
        self._reader = reader
        self._source = reader.source
        self._target_schema = reader.target_schema
        self._takes_every_string = reader.target_schema == "benchmark" and not reader.source.mapped
        self._stats = reader.stats
        self._include_reasoning = include_reasoning
        self._records = 0
        self._whole_documents = 0
        self._documents = 0
        """Each piece of a cut document counts."""
        self._bytes = 0
        self._inline_markers = 0
        self._dropped: Counter[str] = Counter()
        self._has_category = False
        self._first_schema_error: UserError | None = None
        self._missing_columns = [column for columns in self._source.mapped.values() for column in columns]

    @property
    def _plural(self) -> str:
        """What messages call the examples, such as "chats"."""
        return "documents" if self._target_schema in TEXT_SCHEMAS else self._target_schema.removesuffix("s") + "s"

    def _check_category(self, value: Any) -> None:
        category = Fields(value).peek("category") if isinstance(value, dict) else None
        self._has_category |= category is not None
        names = [name.casefold() for name in all_text(str(category) if isinstance(category, int) else category)]
        if not any(entry.casefold() in name for entry in self._source.category_filter for name in names):
            raise DroppedError("other category")

    def _note_unused(self, parser: RecordParser) -> None:
        stats = self._stats
        for unused in parser.unused():
            if self._source.category_filter and normalize_key(unused.key) == "category":
                continue
            stats.add_unused_key(unused.key)
            if parser.is_dispensable(unused):
                continue
            stats.unused_chars += text_length(unused.value)
            if stats.unused[unused.key] == 1:
                if self._target_schema == "problems":
                    if not may_belong_to_prompt(unused.key, unused.value):
                        continue
                    stats.unseen_text.append(unused.key)
                known = stats.remedies.get(unused.kind, (-1, ""))
                stats.remedies[unused.kind] = max(known, parser.remedy(unused))

    def _texts(self, record: Record, stream: RecordStream, parser: RecordParser) -> list[str]:
        """The text of each document that a record gives. An empty string stands for a blank example."""
        value = record.value
        if isinstance(value, MalformedError | DroppedError):
            raise value
        if self._source.category_filter:
            self._check_category(value)
        if stream.is_plain_text:
            if self._target_schema not in TEXT_SCHEMAS:
                raise UserError(
                    f"{stream.display_name}: is plain text, and {self._plural} need JSON, JSONL, CSV, "
                    "TSV, XLSX or Parquet"
                )
            self._inline_markers += value.count(END_OF_TEXT) if stream.format == "text" else 0
            return [value]
        if self._takes_every_string:
            return [as_json(list(all_text(value)))]
        texts = list(map(serialize, parser.read(value, record.bad_cells)))
        if not parser.is_all_used():
            self._note_unused(parser)
        if self._missing_columns:
            self._missing_columns = [column for column in self._missing_columns if not parser.has(column)]
        return texts or [""]

    def _skip(self, problem: str) -> None:
        if self._source.on_error == "stop":
            raise UserError(f"{problem}. Fix it, or set on_error: skip on this source.") from None
        self._dropped["malformed"] += 1
        if self._dropped["malformed"] <= SKIPS_SHOWN:
            log.info("skipped %s", problem)

    def _fast_text(self, record: Record, stream: RecordStream, text_key: str) -> Document | None:
        """The fast path for a large corpus: a record with valid text, whose other keys have all been reported already.

        Returns None for any other record, which then takes the general path.
        """
        value = record.value
        text = value.get(text_key) if isinstance(value, dict) else None
        if not isinstance(text, str) or not text or text.isspace() or record.bad_cells:
            return None
        unused = self._stats.unused
        others = [key for key in value if key != text_key and has_content(value[key])]
        try:
            size = _checked_size(text)
        except MalformedError:
            return None
        if not all(map(unused.__contains__, others)):
            return None
        for key in others:
            unused[key] += 1
            self._stats.unused_chars += text_length(value[key])
        self._records += 1
        self._stats.look_for_chat_markers(text)
        return Document(text, stream.name + record.location, size, True)

    def _surveyed(self, stream: RecordStream, parser: RecordParser) -> Iterator[Record]:
        """Lets the parser look at the first records, and then returns all the records."""
        if stream.is_plain_text or self._takes_every_string:
            return stream.records
        seen: list[Record] = []

        def remembering() -> Iterator[Record]:
            for record in itertools.islice(stream.records, RECORDS_SURVEYED):
                seen.append(record)
                yield record

        try:
            parser.survey(remembering())
        except MixedNumberingError as error:
            raise UserError(f"{stream.display_name}: {error}") from None
        if parser.conventions.first_choice:
            self._stats.counted_from_one.append(stream.name)
        return itertools.chain(seen, stream.records)

    def _documents_of(self, stream: RecordStream, parser: RecordParser) -> Iterator[Document]:
        records = self._surveyed(stream, parser)
        continued = False
        text_key = None
        for record in records:
            if text_key and (document := self._fast_text(record, stream, text_key)):
                yield document
                continue
            is_malformed = isinstance(record.value, MalformedError)
            self._records += is_malformed or not continued
            continued = continued if is_malformed else record.continues
            try:
                texts = self._texts(record, stream, parser)
                sizes = list(map(_checked_size, texts))
            except MalformedError as error:
                self._skip(f"{stream.display_name}{record.location}: {error}")
                continue
            except DroppedError as reason:
                self._dropped[str(reason)] += 1
                continue
            except MixedNumberingError as error:
                raise UserError(f"{stream.display_name}{record.location}: {error}") from None
            except UnknownSchemaError as error:
                refusal = UserError(f"{stream.display_name}{record.location}: {error}")
                if stream.format != "json" or error.ambiguous or next(records, None):
                    raise refusal from None
                self._records -= 1
                self._first_schema_error = self._first_schema_error or refusal
                raise SkippedError("JSON object without known keys") from None
            if parser.schema and parser.schema.name == "text" and not self._source.category_filter:
                text_key = parser.text_key()
            for text, size in zip(texts, sizes, strict=True):
                if not text or text.isspace():
                    self._dropped["empty"] += 1
                    continue
                if stream.format != "code":
                    self._stats.look_for_chat_markers(text)
                yield Document(text, stream.name + record.location, size, not record.continues)

    def _read(self, stream: RecordStream) -> Iterator[Document]:
        """Yields the documents of one file. Long plain text comes in several parts."""
        is_table = stream.format in ("csv", "tsv", "xlsx")
        parser = RecordParser(
            self._target_schema, self._source.mapped, include_reasoning=self._include_reasoning, is_table=is_table
        )
        before = self._records
        try:
            documents = self._documents_of(stream, parser)
            first = list(itertools.islice(documents, 1))
            self._stats.formats[stream.format] += 1
            if parser.schema:
                self._stats.schemas[parser.schema.name] += 1
            self._stats.note_file(stream.name, stream.format)
            yield from itertools.chain(first, documents)
        except SkippedError as reason:
            if self._records > before:
                raise UserError(f"{stream.display_name}: starts as text, but continues as a {reason} file") from None
            self._stats.skipped.add(str(reason), stream.name)
            return
        if self._records == before:  # A file of white space alone.
            self._records += 1
            self._dropped["empty"] += 1

    def _capped(self, documents: Iterable[Document]) -> Iterator[Document]:
        """Counts the documents, and stops at the source's `max_documents` or `max_tokens`."""
        source = self._source
        for document in documents:
            self._whole_documents += document.ends
            self._documents += 1
            self._bytes += document.size
            if source.max_tokens and self._bytes >= BYTES_PER_TOKEN * source.max_tokens:
                yield document._replace(ends=True)
                return
            yield document
            if self._whole_documents == source.max_documents:
                return

    def documents(self, files: Mapping[str, Path], *, alone: bool = True) -> Generator[Document]:
        """Reads the source. `alone` says that `files` are all its files, and not one job's share of them."""
        read = (document for stream in self._reader.streams(files) for document in self._read(stream))
        if self._target_schema != "text":
            yield from self._capped(join_parts(read))
            return
        documents = self._capped(cut_long_documents(read))
        first = next(documents, None)
        second = next(documents, None)
        if first and not second and alone:  # A source's only document is cut, so that some of it can be held out.
            pieces = cut_document(first, max(200, len(first.text) // 20))
            self._documents = len(pieces)
            yield from pieces
        else:
            yield from (document for document in (first, second) if document)
            yield from documents

    def _are_unused_harmless(self) -> bool:
        stats = self._stats
        if self._target_schema == "problems" or not stats.remedies.keys() <= {"column", "outside"}:
            return False
        named = self._source.mapped.keys()
        if not stats.remedies or any(named >= parts for parts in ({"text"}, {"messages"}, {"prompt", "answer"})):
            return True
        return stats.schemas.keys() == {"text"} and stats.unused_chars <= METADATA_SHARE * self._bytes

    def counts(self, *, required: bool) -> dict[str, Any]:
        """The counts for the manifest. If `required`, a source without documents is an error.

        `records` counts the records of the files. `read` counts each piece of a cut document, and equals kept +
        dropped.
        """
        label = self._source.label
        dropped = dict(self._dropped)
        if required and not self._documents:
            if self._first_schema_error:
                raise self._first_schema_error
            why = ", ".join(f"{count} {reason}" for reason, count in dropped.items())
            why = "; ".join(filter(None, (why, str(self._stats.skipped))))
            if self._source.category_filter and not self._has_category:
                why = "category_filter is set, and no record has a 'category'"
            name = without_secrets(self._source.path or label)
            raise UserError(f"{name}: holds no {self._plural} ({why})")
        if required and self._missing_columns and self._stats.schemas:
            column = self._missing_columns[0]
            raise UserError(f"{label}: has no column '{column}'. {suggestion(column, self._stats.unused)}".strip())
        if self._inline_markers and self._source.separator == END_OF_TEXT:
            log.warning(
                "Warning: %s: %s appears %d times inside a line. It separates documents only on a line of its own",
                label,
                END_OF_TEXT,
                self._inline_markers,
            )
        self._stats.are_unused_harmless = self._are_unused_harmless()
        read = self._documents + sum(dropped.values())
        counts = {"records": self._records, "read": read, "bytes_read": self._bytes, "dropped": dropped}
        further = {"unused_keys": self._stats.unused, "skipped_files": self._stats.skipped.counts}
        return counts | {name: dict(found) for name, found in further.items() if found}
