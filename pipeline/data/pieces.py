"""Cuts long documents into pieces for cleaning and splitting, and joins those that must stay whole.

Training reads consecutive pieces as the one text that they were, so cutting costs no context.
"""

import re
from collections.abc import Iterable, Iterator

from pipeline.data.documents import Document
from pipeline.data.records import MAX_RECORD_CHARS
from pipeline.errors import UserError

MAX_UNCUT_CHARS = 50_000
PIECE_CHARS = 6_000
_BREAKS = (re.compile(r"\n[ \t]*\n+"), re.compile(r"\n"), re.compile(r"[.!?。]\s"), re.compile(r"\s"))


def cut_text(text: str, size: int) -> list[str]:
    """Pieces of about `size` characters. Each ends with a paragraph if it can, or else a line, sentence or word."""
    pieces = []
    start = 0
    while len(text) - start > 2 * size:
        found = (pattern.search(text, start + size * 3 // 4, start + 2 * size) for pattern in _BREAKS)
        end = next((match.end() for match in found if match), start + size)
        pieces.append(text[start:end])
        start = end
    return [*pieces, text[start:]]


def cut_document(document: Document, size: int) -> list[Document]:
    texts = cut_text(document.text, size)
    last = len(texts) - 1
    return [
        Document(text, document.origin, len(text.encode()), document.ends and i == last) for i, text in enumerate(texts)
    ]


def cut_long_documents(parts: Iterable[Document]) -> Iterator[Document]:
    """`parts` are whole documents, or the blocks in which a long plain text was read."""
    rest: Document | None = None
    for part in parts:
        document = part._replace(text=rest.text + part.text, origin=rest.origin) if rest else part
        if rest is None and document.ends and len(document.text) <= MAX_UNCUT_CHARS:
            yield document
            continue
        pieces = cut_document(document, PIECE_CHARS)
        rest = None if document.ends else pieces.pop()
        yield from pieces
    if rest:
        yield rest._replace(ends=True)


def join_parts(parts: Iterable[Document]) -> Iterator[Document]:
    """Joins the blocks in which a long plain text was read, for the roles that keep documents whole."""
    held: list[Document] = []
    for part in parts:
        if part.ends and not held and part.size <= MAX_RECORD_CHARS:
            yield part
            continue
        held.append(part)
        size = sum(one.size for one in held)
        if size > MAX_RECORD_CHARS:
            raise UserError(
                f"{held[0].origin}: a held-out document exceeds the limit of {MAX_RECORD_CHARS // 2**20} MiB"
            )
        if part.ends:
            yield Document("".join(one.text for one in held), held[0].origin, size, True)
            held = []
