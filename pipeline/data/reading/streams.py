"""From a file's bytes to its lines, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import itertools
import logging
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import zstandard

from pipeline.data.reading.records import MAX_EXPANSION, MAX_RECORD_CHARS
from pipeline.errors import UserError

log = logging.getLogger(__name__)

BLOCK = 2**20
UNDECODED = re.compile("[\udc80-\udcff]")
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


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


def unpacked(read: Callable[[int], bytes], name: str) -> "io.BufferedReader[Any]":
    """The first bytes tell the compression, since servers and people unpack files without renaming them."""
    counter = _Stream(read)
    packed = io.BufferedReader(counter, 2**16)
    unpacker = next((make for magic, make in _UNPACKERS.items() if re.match(magic, packed.peek(16))), None)
    if unpacker is None:
        return packed
    unpack = unpacker(packed)

    def guarded(size: int) -> bytes:
        if result.count > MAX_RECORD_CHARS + MAX_EXPANSION * counter.count:
            raise UserError(
                f"{name}: unpacks to over {MAX_EXPANSION} times its size. If that is right, unpack it yourself."
            )
        try:
            return unpack(size)
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
            raise UserError(f"{name}: is damaged or cut off: {error}") from None

    result = _Stream(guarded)
    return io.BufferedReader(result, BLOCK)


def _declared_encoding(head: bytes, name: str) -> str | None:
    """From a BOM, or from the zero bytes that UTF-16 puts beside every ASCII character."""
    for bom, encoding in _BOMS:
        if head.startswith(bom):
            return encoding
    even, odd = head[:4096:2].count(0), head[1:4096:2].count(0)
    if max(even, odd) > len(head[:4096]) / 20 and min(even, odd) <= max(even, odd) / 10:
        encoding = "utf-16-be" if even > odd else "utf-16-le"
        log.info("%s: has no BOM; guessed the encoding %s. The source's 'encoding' overrides that.", name, encoding)
        return encoding
    return None


def _guess_legacy(sample: bytes) -> str | None:
    """Detectors mistake short Western text for Central European, so Windows-1252 wins where it is plausible."""
    from charset_normalizer import from_bytes

    words = re.findall(rb"[A-Za-z\x80-\xff]+", sample)
    foreign = sum(len(word) > 2 and min(word) > 127 for word in words) > len(words) / 10
    # Symbols inside a word are the letters of another code page.
    odd = re.findall(rb"[a-z][\x8f\x9f\xa3\xa5\xb1\xb3\xb6\xb9\xbc\xbe\xbf][a-z]|[\x81\x8d\x8f\x90\x9d]", sample)
    if not foreign and len(odd) <= len(words) / 200:
        return "cp1252"
    best = from_bytes(sample, cp_exclusion=["utf_8", "utf_16", "utf_16_be", "utf_16_le"]).best()
    return best.encoding if best else None


def _raw(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _settle_encoding(lines: Iterator[str], name: str) -> Iterator[str]:
    """Lines decoded as UTF-8, until the first one beyond ASCII and those after it show the real encoding."""
    number = 0
    for number, line in enumerate(lines):  # noqa: B007
        if not line.isascii():
            break
        yield line
    else:
        return
    ahead, size = [line], len(line)
    while size < BLOCK and (line := next(lines, "")):
        ahead.append(line)
        size += len(line)
    sample = "".join(line for line in ahead if not line.isascii())[: 2 * BLOCK]
    invalid = len(UNDECODED.findall(sample))
    if invalid <= len(sample) - len(sample.encode("ascii", "ignore")) - invalid:
        yield from itertools.chain(ahead, lines)
        return
    encoding = _guess_legacy(_raw(sample))
    if encoding is None:
        raise UserError(f"{name}:{number + 1}: is not UTF-8, and no other encoding fits. Set the source's 'encoding'.")
    log.info("%s: is not UTF-8; guessed the encoding %s. The source's 'encoding' overrides that.", name, encoding)
    for position, line in enumerate(itertools.chain(ahead, lines), number + 1):
        if encoding == "cp1252" and not line.isascii() and not UNDECODED.search(line):
            raise UserError(f"{name}:{position}: is UTF-8, but other lines are not. Save the file in one encoding.")
        yield line if line.isascii() else _raw(line).decode(encoding, "surrogateescape")


def read_lines(stream: "io.BufferedReader[Any]", name: str, encoding: str | None) -> Iterator[str]:
    """Lines that end in LF, and pieces of those beyond the record limit.

    Bytes that don't decode arrive as lone surrogates, which make their record malformed.
    """
    head = stream.peek(4096)
    if head.startswith((b"PK\x03\x04", b"%PDF-", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{name}: is a ZIP, Office or PDF file, whatever its name says. Export it as text.")
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{name}: is a Git LFS pointer, not the data. Run `git lfs pull`.")
    encoding = encoding or _declared_encoding(head, name)
    text = io.TextIOWrapper(stream, encoding or "utf-8", errors="surrogateescape", newline=None)
    lines = iter(lambda: text.readline(MAX_RECORD_CHARS + 1), "")
    try:
        # Files that were joined with `cat` have a BOM on later lines too.
        for line in lines if encoding else _settle_encoding(lines, name):
            yield line.lstrip("\ufeff")
    except UnicodeError as error:
        raise UserError(f"{name}: is not valid {encoding} ({error}). Set the source's 'encoding'.") from None
