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
from pipeline.data.records import MAX_RECORD_CHARS, DroppedError, Record, RecordStream, SkippedError
from pipeline.data.schemas.columns import UnknownSchemaError
from pipeline.data.schemas.fields import Fields, all_text, as_json, has_content, normalize_key
from pipeline.data.schemas.parser import RecordParser, stored
from pipeline.data.schemas.problems import may_belong_to_prompt
from pipeline.errors import MalformedError, UserError
from pipeline.tokenization.base import END_OF_TEXT

log = logging.getLogger(__name__)

BYTES_PER_TOKEN = 4
SKIPS_SHOWN = 5
METADATA_SHARE = 0.2
RECORDS_SURVEYED = 5_000
NEED_RECORDS = {"chats": "chats", "preferences": "preferences", "problems": "problems", "task": "tasks"}


def _checked_size(text: str) -> int:
    if len(text) > 2 * MAX_RECORD_CHARS:
        raise MalformedError(f"exceeds the limit of {MAX_RECORD_CHARS // 2**20} Mi characters")
    try:
        return len(text) if text.isascii() else len(text.encode())
    except UnicodeEncodeError as error:
        raise MalformedError(describe_undecodable(text, error.start)) from None


class Ingest:
    """The reader has the source's role. Only text is cut into pieces."""

    def __init__(self, reader: SourceReader, *, include_reasoning: bool = False) -> None:
        self._reader = reader
        self._source = reader.source
        self._role = reader.role
        self._stats = reader.stats
        self._include_reasoning = include_reasoning
        self._records = self._whole = self._documents = self._bytes = self._inline_markers = 0
        self._dropped: Counter[str] = Counter()
        self._has_category = False
        self._first_without_shape: UserError | None = None
        self._columns_unseen = [column for columns in self._source.mapped.values() for column in columns]

    def _filter(self, value: Any) -> None:
        category = Fields(value).peek("category") if isinstance(value, dict) else None
        self._has_category |= category is not None
        names = [name.casefold() for name in all_text(str(category) if isinstance(category, int) else category)]
        if not any(entry.casefold() in name for entry in self._source.category_filter for name in names):
            raise DroppedError("other category")

    def _note_unused(self, examples: RecordParser) -> None:
        stats = self._stats
        for unused in examples.unused():
            if self._source.category_filter and normalize_key(unused.key) == "category":
                continue
            stats.leave(unused.key)
            if examples.is_dispensable(unused):
                continue
            stats.unused_chars += sum(map(len, all_text(unused.value)))
            if stats.unused[unused.key] == 1:
                if self._role == "problems":
                    if not may_belong_to_prompt(unused.key, unused.value):
                        continue
                    stats.unseen_text.append(unused.key)
                known = stats.remedies.get(unused.kind, (-1, ""))
                stats.remedies[unused.kind] = max(known, examples.remedy(unused))

    def _texts(self, record: Record, stream: RecordStream, examples: RecordParser) -> list[str]:
        value = record.value
        if isinstance(value, MalformedError | DroppedError):
            raise value
        if self._source.category_filter:
            self._filter(value)
        if stream.is_plain_text:
            if self._role in NEED_RECORDS:
                raise UserError(
                    f"{stream.display_name}: is plain text, and {NEED_RECORDS[self._role]} need JSON, JSONL, CSV, "
                    "TSV, XLSX or Parquet"
                )
            self._inline_markers += value.count(END_OF_TEXT) if stream.format == "text" else 0
            return [value]
        if self._role == "benchmark" and not self._source.mapped:
            return [as_json(list(all_text(value)))]
        texts = list(map(stored, examples.read(value, record.bad_cells)))
        if not examples.is_all_used():
            self._note_unused(examples)
        if self._columns_unseen:
            self._columns_unseen = [column for column in self._columns_unseen if not examples.has(column)]
        return texts or [""]

    def _skip(self, problem: str) -> None:
        if self._source.on_error == "stop":
            raise UserError(f"{problem}. Mend it, or set on_error: skip on this source.") from None
        self._dropped["malformed"] += 1
        if self._dropped["malformed"] <= SKIPS_SHOWN:
            log.info("skipped %s", problem)

    def _usual_text(self, record: Record, stream: RecordStream, text_key: str) -> Document | None:
        """The fast way for nearly all of a large corpus: a sound text, beside keys that were named before."""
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
            self._stats.unused_chars += sum(map(len, all_text(value[key])))
        self._records += 1
        self._stats.look_for_markers(text)
        return Document(text, stream.name + record.location, size, True)

    def _surveyed(self, stream: RecordStream, examples: RecordParser) -> Iterator[Record]:
        """Its records, after `examples` has looked at as many of the first as it needs."""
        if stream.is_plain_text:
            return stream.records
        seen: list[Record] = []

        def values() -> Iterator[Any]:
            for record in itertools.islice(stream.records, RECORDS_SURVEYED):
                seen.append(record)
                yield record.value

        examples.survey(values())
        if examples.conventions.first_choice:
            self._stats.counted_from_one.append(stream.name)
        return itertools.chain(seen, stream.records)

    def _documents_of(self, stream: RecordStream, examples: RecordParser) -> Iterator[Document]:
        records = self._surveyed(stream, examples)
        continued = False
        text_key = None
        for record in records:
            if text_key and (document := self._usual_text(record, stream, text_key)):
                yield document
                continue
            is_fault = isinstance(record.value, MalformedError)
            self._records += is_fault or not continued
            continued = continued if is_fault else record.continues
            try:
                texts = self._texts(record, stream, examples)
                sizes = list(map(_checked_size, texts))
            except MalformedError as error:
                self._skip(f"{stream.display_name}{record.location}: {error}")
                continue
            except DroppedError as reason:
                self._dropped[str(reason)] += 1
                continue
            except UnknownSchemaError as error:
                refusal = UserError(f"{stream.display_name}{record.location}: {error}")
                if stream.format != "json" or error.ambiguous or next(records, None):
                    raise refusal from None
                self._records -= 1
                self._first_without_shape = self._first_without_shape or refusal
                raise SkippedError("JSON object without known keys") from None
            if examples.layout and examples.layout.shape == "text" and not self._source.category_filter:
                text_key = examples.text_key()
            for text, size in zip(texts, sizes, strict=True):
                if not text or text.isspace():
                    self._dropped["empty"] += 1
                    continue
                if stream.format != "code":
                    self._stats.look_for_markers(text)
                yield Document(text, stream.name + record.location, size, not record.continues)

    def _read(self, stream: RecordStream) -> Iterator[Document]:
        """Whole documents, but for long plain text, which comes in parts."""
        is_table = stream.format in ("csv", "tsv", "xlsx")
        examples = RecordParser(
            self._role, self._source.mapped, include_reasoning=self._include_reasoning, is_table=is_table
        )
        before = self._records
        try:
            documents = self._documents_of(stream, examples)
            first = list(itertools.islice(documents, 1))
            self._stats.formats[stream.format] += 1
            self._stats.schemas.update([examples.layout.shape] if examples.layout else [])
            self._stats.note_file(stream.name, stream.format)
            yield from itertools.chain(first, documents)
        except SkippedError as reason:
            if self._records > before:
                raise UserError(f"{stream.display_name}: starts as text, and goes on as a {reason} file") from None
            self._stats.skipped.add(str(reason), stream.name)
            return
        if self._records == before:  # A file of white space alone.
            self._records += 1
            self._dropped["empty"] += 1

    def _capped(self, documents: Iterable[Document]) -> Iterator[Document]:
        source = self._source
        for document in documents:
            self._whole += document.ends
            self._documents += 1
            self._bytes += document.size
            if source.max_tokens and self._bytes >= BYTES_PER_TOKEN * source.max_tokens:
                yield document._replace(ends=True)
                return
            yield document
            if self._whole == source.max_documents:
                return

    def documents(self, files: Mapping[str, Path], *, alone: bool = True) -> Generator[Document]:
        """`alone` says that these are all the files of their source."""
        read = (document for stream in self._reader.streams(files) for document in self._read(stream))
        if self._role != "text":
            yield from self._capped(join_parts(read))
            return
        documents = self._capped(cut_long_documents(read))
        first, second = next(documents, None), next(documents, None)
        if first and not second and alone:  # Even a short lone document has to give a validation split.
            pieces = cut_document(first, max(200, len(first.text) // 20))
            self._documents = len(pieces)
            yield from pieces
        else:
            yield from (document for document in (first, second) if document)
            yield from documents

    def _are_unused_harmless(self) -> bool:
        stats = self._stats
        if self._role == "problems" or not stats.remedies.keys() <= {"column", "outside"}:
            return False
        named = self._source.mapped.keys()
        if not stats.remedies or any(named >= parts for parts in ({"text"}, {"messages"}, {"prompt", "answer"})):
            return True
        return stats.schemas.keys() == {"text"} and stats.unused_chars <= METADATA_SHARE * self._bytes

    def counts(self, *, required: bool) -> dict[str, Any]:
        """`records` are as in the files. `read` counts each piece of a cut document, and equals kept + dropped."""
        label, dropped = self._source.label, dict(self._dropped)
        if required and not self._documents:
            if self._first_without_shape:
                raise self._first_without_shape
            why = ", ".join(f"{count} {reason}" for reason, count in dropped.items())
            why = "; ".join(filter(None, (why, str(self._stats.skipped))))
            if self._source.category_filter and not self._has_category:
                why = "category_filter is set, and no record has a 'category'"
            name = without_secrets(self._source.path or label)
            raise UserError(f"{name}: holds no {NEED_RECORDS.get(self._role, 'documents')} ({why})")
        if required and self._columns_unseen and self._stats.schemas:
            column = self._columns_unseen[0]
            raise UserError(f"{label}: has no column '{column}'. {suggestion(column, self._stats.unused)}".strip())
        if self._inline_markers and self._source.separator == END_OF_TEXT:
            log.warning(
                "Warning: %s: %s stands %d times inside a line, where it stays text",
                label,
                END_OF_TEXT,
                self._inline_markers,
            )
        self._stats.are_unused_harmless = self._are_unused_harmless()
        read = self._documents + sum(dropped.values())
        counts = {"records": self._records, "read": read, "bytes_read": self._bytes, "dropped": dropped}
        further = {"unused_keys": self._stats.unused, "skipped_files": self._stats.skipped.counts}
        return counts | {name: dict(found) for name, found in further.items() if found}
