"""From a file's bytes to its lines, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import zstandard

from pipeline.data.records import MAX_EXPANSION, MAX_RECORD_CHARS, SkippedError, most_unpacked
from pipeline.errors import UserError

BLOCK = 2**20
UNDECODED = re.compile("[\udc80-\udcff]")
OLD_OFFICE = b"\xd0\xcf\x11\xe0"
# ASCII reads alike in nearly all encodings. UTF-16 has zero bytes, and ISO 2022 has escapes.
_TELLING_BYTE = re.compile(rb"[\0\x80-\xff]|\x1b\$")
# chardet gives even a few lines in a legacy encoding about 0.02, and bytes that fit no language less than this.
LEAST_CONFIDENCE = 0.01


class _Stream(io.RawIOBase):
    """A stream made from a `read` function, which counts its bytes."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read, self._pending, self.count = read, memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._pending = self._pending or memoryview(self._read(len(buffer)))
        size = min(len(buffer), len(self._pending))
        buffer[:size], self._pending = self._pending[:size], self._pending[size:]
        self.count += size
        return size


def _zstd(packed: IO[bytes]) -> Callable[[int], bytes]:
    """zstandard's stream reader takes a file that was cut off for a whole one, so frames are followed here."""

    def blocks() -> Iterator[bytes]:
        frame = None
        while data := packed.read(4096):  # Small reads bound what one of them can unpack to.
            while data:
                frame = frame or zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj()
                yield frame.decompress(data)
                frame, data = (None, frame.unused_data) if frame.eof else (frame, b"")
        if frame:
            raise EOFError("the file ends in the middle of a frame")

    filled = filter(None, blocks())
    return lambda _: next(filled, b"")


_UNPACKERS: dict[bytes, Callable[[Any], Callable[[int], bytes]]] = {
    rb"\x1f\x8b": lambda packed: gzip.GzipFile(fileobj=packed).read,
    rb"BZh\d(1AY&SY|\x17rE8P)": lambda packed: bz2.BZ2File(packed).read,
    rb"\xfd7zXZ\x00": lambda packed: lzma.LZMAFile(packed).read,  # noqa: SIM115
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _zstd,
}


def is_packed(file: IO[bytes]) -> bool:
    """Of a file that can seek."""
    head = file.read(16)
    file.seek(0)
    return any(re.match(magic, head) for magic in _UNPACKERS)


def from_chunks(chunks: Iterator[bytes]) -> "io.BufferedReader[Any]":
    filled = filter(None, chunks)
    return io.BufferedReader(_Stream(lambda _: next(filled, b"")), 2**16)


def unpacked(read: Callable[[int], bytes], name: str) -> "io.BufferedReader[Any]":
    """The first bytes tell the compression, since servers and people unpack files without renaming them."""
    counter = _Stream(read)
    packed = io.BufferedReader(counter, 2**16)
    unpacker = next((make for magic, make in _UNPACKERS.items() if re.match(magic, packed.peek(16))), None)
    if unpacker is None:
        return packed
    unpack = unpacker(packed)

    def guarded(size: int) -> bytes:
        if result.count > most_unpacked(counter.count):
            raise UserError(
                f"{name}: unpacks to over {MAX_EXPANSION} times its size. If that is right, unpack it yourself."
            )
        try:
            return unpack(size)
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
            raise UserError(f"{name}: is damaged or cut off: {error}") from None

    result = _Stream(guarded)
    return io.BufferedReader(result, BLOCK)


def _is_utf8(sample: bytes) -> bool:
    """Also with a damaged byte: chardet takes such English for Latin-1, which garbles every curly quote."""
    valid = sample.decode(errors="ignore")
    stray_bytes = len(sample) - len(valid.encode())
    characters = len(valid) - len(valid.encode("ascii", "ignore"))
    return characters >= max(1, 2 * stray_bytes) and b"\0" not in sample


def _encoding_of(sample: bytes, name: str) -> str:
    if _is_utf8(sample):
        return "utf-8"
    import chardet

    found = chardet.detect(sample, max_bytes=len(sample), prefer_superset=True)
    if found["encoding"] is None:
        raise SkippedError("binary")
    if found["confidence"] < LEAST_CONFIDENCE:
        raise UserError(f"{name}: cannot tell its encoding. Name it in the source, such as encoding: cp1252.")
    return codecs.lookup(found["encoding"]).name


def _as_utf8(stream: IO[bytes], name: str, encoding: str | None, found: Callable[[str], None]) -> Iterator[bytes]:
    """The encoding is found at the first byte that tells it, however late that comes."""
    blocks = iter(lambda: stream.read(BLOCK), b"")
    block = next(blocks, b"")
    while encoding is None:
        if not block:
            found("ascii")
            return
        is_plain = block.isascii() and b"\0" not in block and b"\x1b" not in block
        if not is_plain and (telling := _TELLING_BYTE.search(block)):
            start = max(0, telling.start() - 1024)
            block += next(blocks, b"")
            encoding = _encoding_of(block[start : start + BLOCK], name)
        else:
            yield block
            block = next(blocks, b"")
    found(encoding)
    decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
    while block and encoding not in ("utf-8", "utf-8-sig"):
        yield decoder.decode(block).encode(errors="surrogateescape")
        block = next(blocks, b"")
    yield block or decoder.decode(b"", final=True).encode(errors="surrogateescape")
    yield from blocks


def read_lines(
    stream: "io.BufferedReader[Any]", name: str, encoding: str | None, found: Callable[[str], None] = lambda _: None
) -> Iterator[str]:
    """Lines that end in LF, and pieces of those beyond the record limit. `found` is told the encoding.

    Bytes that don't decode arrive as lone surrogates, which make their record malformed.
    """
    head = stream.peek(4096)
    if head.startswith((b"PK\x03\x04", b"%PDF-", OLD_OFFICE)):
        raise UserError(f"{name}: is a ZIP, Office or PDF file, whatever its name says. Give it its own extension.")
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{name}: is a Git LFS pointer, not the data. Run `git lfs pull`.")
    recoded = from_chunks(_as_utf8(stream, name, encoding, found))
    text = io.TextIOWrapper(recoded, "utf-8", errors="surrogateescape", newline=None)
    try:
        while line := text.readline(MAX_RECORD_CHARS + 1):
            yield line.lstrip("\ufeff")  # Files that were joined with `cat` have a BOM on later lines too.
    except UnicodeError as error:
        raise UserError(f"{name}: cannot be decoded ({error}). Set the source's 'encoding'.") from None


def without_fence(lines: Iterator[str]) -> Iterator[str]:
    """Blanks the ``` lines around data that was copied from a chat, and so keeps the numbers of the others."""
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


def undecoded(text: str, at: int) -> str:
    """The problem of a record whose character at this place is a lone surrogate."""
    near = text[max(0, at - 20) : at + 20].encode(errors="replace").decode()
    cause = "bytes of another encoding" if UNDECODED.match(text, at) else "half of a surrogate pair"
    return f"has {cause} near {near!r}. If the whole file is in another encoding, set 'encoding'"
