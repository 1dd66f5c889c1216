"""Reads one source into documents, and accounts for every record."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from pipeline.config.data import Source
from pipeline.data.documents import Document
from pipeline.data.reading.layouts import Layout, all_text, columns_of
from pipeline.data.reading.origins import Origin
from pipeline.data.reading.pairs import pair_of
from pipeline.data.reading.plain_text import cut
from pipeline.data.reading.records import MAX_RECORD_CHARS, MalformedError, Record
from pipeline.data.reading.streams import UNDECODED
from pipeline.data.reading.tasks import item_of
from pipeline.errors import UserError
from pipeline.tokenization.base import END_OF_TEXT

log = logging.getLogger(__name__)

HUGE_CHARS = 50_000
PIECE_CHARS = 6_000
BYTES_PER_TOKEN = 4
SKIPS_SHOWN = 5
NEED_RECORDS = {"chats": "chats", "preferences": "preferences", "task": "tasks"}


def _checked_size(text: str) -> int:
    if len(text) > 2 * MAX_RECORD_CHARS:
        raise MalformedError(f"exceeds the limit of {MAX_RECORD_CHARS // 2**20} Mi characters")
    try:
        return len(text.encode())
    except UnicodeEncodeError as error:
        near = text[max(0, error.start - 20) : error.start + 20].encode(errors="replace").decode()
        cause = "bytes of another encoding" if UNDECODED.match(text, error.start) else "half of a surrogate pair"
        raise MalformedError(
            f"has {cause} near {near!r}. If the whole file is in another encoding, set 'encoding'"
        ) from None


class Ingest:
    """`role` is text, validation, chats, preferences, benchmark or task. Only text is cut into pieces."""

    def __init__(self, source: Source, role: str, *, include_reasoning: bool = False) -> None:
        """`include_reasoning` is for chats that are read as text."""
        self._include_reasoning = include_reasoning
        self._source, self._role = source, role
        self._records = self._whole = self._documents = self._bytes = self._inline_markers = 0
        self._dropped: Counter[str] = Counter()
        self._has_category = False

    def _text(self, record: Record, origin: Origin, layouts: list[Layout]) -> str | None:
        """None for a record that the category filter leaves out."""
        source, value = self._source, record.value
        if isinstance(value, MalformedError):
            raise value
        if source.category_filter:
            category = columns_of(value).get("category") if isinstance(value, dict) else None
            self._has_category |= category is not None
            names = [name.casefold() for name in all_text(str(category) if isinstance(category, int) else category)]
            if not any(entry.casefold() in name for entry in source.category_filter for name in names):
                return None
        if origin.plain:
            if self._role in NEED_RECORDS:
                raise UserError(
                    f"{origin.shown}: is plain text, and {NEED_RECORDS[self._role]} need JSON, JSONL, CSV, TSV or "
                    "Parquet"
                )
            if "\0" in value:
                raise MalformedError("has zero bytes, so it is no text")
            self._inline_markers += value.count(END_OF_TEXT)
            return str(value)
        if self._role == "benchmark" and not source.text_column:
            return json.dumps(list(all_text(value)), ensure_ascii=False)
        if self._role in ("preferences", "task"):
            item = pair_of(value) if self._role == "preferences" else item_of(value)
            return json.dumps(item, ensure_ascii=False) if item else ""
        if not layouts:
            if not isinstance(value, dict | str | list):
                raise MalformedError(f"expected an object, found {json.dumps(value)}")
            layouts.append(
                Layout.find(value, origin.shown + record.place, chats=self._role == "chats", chosen=source.text_column)
            )
        if self._role != "chats":
            return layouts[0].text(value, include_reasoning=self._include_reasoning)
        chat = layouts[0].chat(value)
        asked = [message["content"].strip() for message in chat["messages"] if message["role"] == "user"]
        # A chat whose prompts are all blank has lost them on the way.
        return json.dumps(chat, ensure_ascii=False) if chat["messages"] and (any(asked) or not asked) else ""

    def _read(self, origin: Origin) -> Iterator[Document]:
        """Whole documents, but for long plain text, which comes in parts."""
        layouts: list[Layout] = []
        continued, records = False, self._records
        for record in origin.records:
            self._records += not continued
            continued = record.continues
            try:
                text = self._text(record, origin, layouts)
                size = _checked_size(text or "")
            except MalformedError as error:
                problem = f"{origin.shown}{record.place}: {error}"
                if self._source.on_error == "stop":
                    raise UserError(f"{problem}. Mend it, or set on_error: skip on this source.") from None
                self._dropped["malformed"] += 1
                if self._dropped["malformed"] <= SKIPS_SHOWN:
                    log.info("skipped %s", problem)
                continue
            if not text or text.isspace():
                self._dropped["other category" if text is None else "empty"] += 1
            else:
                yield Document(text, origin.name + record.place, size, not record.continues)
        if self._records == records:  # A file of white space alone.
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

    def _pieces(self, documents: Iterable[Document]) -> Iterator[Document]:
        """Training reads consecutive pieces as the one text that they were, so cutting costs no context."""
        rest: Document | None = None
        for part in documents:
            document = part._replace(text=rest.text + part.text, origin=rest.origin) if rest else part
            if rest is None and document.ends and len(document.text) <= HUGE_CHARS:
                yield document
                continue
            pieces = _as_pieces(document, PIECE_CHARS)
            rest = None if document.ends else pieces.pop()
            yield from pieces
        if rest:
            yield rest._replace(ends=True)

    def documents(self, origins: Iterable[Origin], *, alone: bool = True) -> Iterator[Document]:
        """`alone` says that these are all the files of their source."""
        read = (document for origin in origins for document in self._read(origin))
        if self._role != "text":
            yield from self._capped(_joined(read))
            return
        documents = self._capped(self._pieces(read))
        first, second = next(documents, None), next(documents, None)
        if first and not second and alone:  # Even a short lone document has to give a validation split.
            pieces = _as_pieces(first, max(200, len(first.text) // 20))
            self._documents = len(pieces)
            yield from pieces
        else:
            yield from (document for document in (first, second) if document)
            yield from documents

    def counts(self, *, required: bool) -> dict[str, Any]:
        """`records` are as in the files. `read` counts each piece of a cut document, and equals kept + dropped."""
        label, dropped = self._source.label, dict(self._dropped)
        if required and not self._documents:
            why = ", ".join(f"{count} {reason}" for reason, count in dropped.items())
            if self._source.category_filter and not self._has_category:
                why = "category_filter is set, and no record has a 'category'"
            raise UserError(
                f"{self._source.path or label}: holds no {NEED_RECORDS.get(self._role, 'documents')} ({why})"
            )
        if self._inline_markers and self._source.separator == END_OF_TEXT:
            log.warning(
                "Warning: %s: %s stands %d times inside a line, where it stays text",
                label,
                END_OF_TEXT,
                self._inline_markers,
            )
        read = self._documents + sum(dropped.values())
        return {"records": self._records, "read": read, "bytes_read": self._bytes, "dropped": dropped}


def _as_pieces(document: Document, size: int) -> list[Document]:
    texts = cut(document.text, size)
    last = len(texts) - 1
    return [
        Document(text, document.origin, len(text.encode()), document.ends and i == last) for i, text in enumerate(texts)
    ]


def _joined(parts: Iterable[Document]) -> Iterator[Document]:
    held: list[Document] = []
    for part in parts:
        held.append(part)
        size = sum(one.size for one in held)
        if size > MAX_RECORD_CHARS:
            raise UserError(
                f"{held[0].origin}: a held-out document exceeds the limit of {MAX_RECORD_CHARS // 2**20} MiB"
            )
        if part.ends:
            yield Document("".join(one.text for one in held), held[0].origin, size, True)
            held = []
