"""Decodes a file's bytes into lines, whatever its encoding and line ends."""

import codecs
import io
import itertools
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

from pipeline.data.formats.compression import BLOCK, from_chunks
from pipeline.data.records import MAX_RECORD_CHARS, SkippedError
from pipeline.errors import UserError

UNDECODABLE = re.compile("[\udc80-\udcff]")
"""What the error handler `surrogateescape` puts in place of a byte that does not decode."""
OLD_OFFICE = b"\xd0\xcf\x11\xe0"
"""The first bytes of a .doc or .xls file."""
# The first byte that can tell encodings apart. UTF-16 has zero bytes, and ISO 2022 has escape sequences.
_NON_ASCII_BYTE = re.compile(rb"[\0\x80-\xff]|\x1b\$")
# chardet gives even a few lines in a legacy encoding about 0.02, and bytes that fit no language less than this.
MIN_CONFIDENCE = 0.01


def _is_utf8(sample: bytes) -> bool:
    """Whether a sample is UTF-8, allowing for a few damaged bytes.

    chardet confidently takes English UTF-8 with one damaged byte for Latin-1, which garbles every curly quote.
    """
    valid = sample.decode(errors="ignore")
    stray_bytes = len(sample) - len(valid.encode())
    characters = len(valid) - len(valid.encode("ascii", "ignore"))
    return characters >= max(1, 2 * stray_bytes) and b"\0" not in sample


def _detect_encoding(sample: bytes, name: str) -> str:
    if _is_utf8(sample):
        return "utf-8"
    import chardet

    found = chardet.detect(sample, max_bytes=len(sample), prefer_superset=True)
    if found["encoding"] is None:
        raise SkippedError("binary")
    if found["confidence"] < MIN_CONFIDENCE:
        raise UserError(f"{name}: cannot tell its encoding. Set it on the source, for example encoding: cp1252.")
    return codecs.lookup(found["encoding"]).name


def _as_utf8(stream: IO[bytes], name: str, encoding: str | None, on_encoding: Callable[[str], None]) -> Iterator[bytes]:
    """Recodes a stream as UTF-8. Without an `encoding`, it is detected at the first non-ASCII byte, however late."""
    blocks = iter(lambda: stream.read(BLOCK), b"")
    block = next(blocks, b"")
    while encoding is None:
        if not block:
            on_encoding("ascii")
            return
        is_plain = block.isascii() and b"\0" not in block and b"\x1b" not in block
        if not is_plain and (non_ascii := _NON_ASCII_BYTE.search(block)):
            start = max(0, non_ascii.start() - 1024)
            block += next(blocks, b"")
            encoding = _detect_encoding(block[start : start + BLOCK], name)
        else:
            yield block
            block = next(blocks, b"")
    on_encoding(encoding)
    decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
    while block and encoding not in ("utf-8", "utf-8-sig"):
        yield decoder.decode(block).encode(errors="surrogateescape")
        block = next(blocks, b"")
    yield block or decoder.decode(b"", final=True).encode(errors="surrogateescape")
    yield from blocks


def read_lines(
    stream: "io.BufferedReader[Any]",
    name: str,
    encoding: str | None,
    on_encoding: Callable[[str], None] = lambda _: None,
) -> Iterator[str]:
    """Yields lines that end in LF. A line longer than `MAX_RECORD_CHARS` comes in several pieces.

    Bytes that don't decode become lone surrogates, which later make their record malformed. `on_encoding` is called
    with the name of the encoding.
    """
    head = stream.peek(4096)
    if head.startswith((b"PK\x03\x04", b"%PDF-", OLD_OFFICE)):
        raise UserError(f"{name}: is a ZIP, Office or PDF file, whatever its name says. Give it its own extension.")
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{name}: is a Git LFS pointer, not the data. Run `git lfs pull`.")
    recoded = from_chunks(_as_utf8(stream, name, encoding, on_encoding))
    text = io.TextIOWrapper(recoded, "utf-8", errors="surrogateescape", newline=None)
    try:
        while line := text.readline(MAX_RECORD_CHARS + 1):
            yield line.lstrip("\ufeff")  # Files that were joined with `cat` have a BOM on later lines too.
    except UnicodeError as error:
        raise UserError(f"{name}: cannot be decoded ({error}). Set the source's 'encoding'.") from None


def without_code_fence(lines: Iterator[str]) -> Iterator[str]:
    """Removes the ``` lines around data that was copied from a chat. The other lines keep their numbers."""
    first = next(lines, "")
    if not re.fullmatch(r"```\w*\s*", first):
        yield from itertools.chain([first] if first else [], lines)
        return
    held = ["\n"]
    for line in lines:
        if line.strip():
            yield from held
            held = []
        held.append(line)
    if held[0].strip() != "```":
        yield from held


def describe_undecodable(text: str, at: int) -> str:
    """The error message for a text that has a lone surrogate at the index `at`."""
    near = text[max(0, at - 20) : at + 20].encode(errors="replace").decode()
    cause = "bytes of another encoding" if UNDECODABLE.match(text, at) else "half of a surrogate pair"
    return f"has {cause} near {near!r}. If the whole file is in another encoding, set 'encoding'"
