"""Decompresses gzip, bzip2, xz and Zstandard as a stream."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import zstandard

from pipeline.data.records import MAX_EXPANSION, max_decompressed_bytes
from pipeline.errors import UserError

BLOCK = 2**20


class _Stream(io.RawIOBase):
    """A stream made from a `read` function, which counts its bytes."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read
        self._pending = memoryview(b"")
        self.count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._pending = self._pending or memoryview(self._read(len(buffer)))
        size = min(len(buffer), len(self._pending))
        buffer[:size] = self._pending[:size]
        self._pending = self._pending[size:]
        self.count += size
        return size


def _zstd(compressed: IO[bytes]) -> Callable[[int], bytes]:
    """Decompresses frame by frame, because zstandard's stream reader does not notice a truncated file."""

    def blocks() -> Iterator[bytes]:
        frame = None
        while data := compressed.read(4096):  # Small reads bound what one of them can unpack to.
            while data:
                frame = frame or zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj()
                yield frame.decompress(data)
                if not frame.eof:
                    break
                data = frame.unused_data
                frame = None
        if frame:
            raise EOFError("the file ends in the middle of a frame")

    filled = filter(None, blocks())
    return lambda _: next(filled, b"")


_DECOMPRESSORS: dict[bytes, Callable[[Any], Callable[[int], bytes]]] = {
    rb"\x1f\x8b": lambda compressed: gzip.GzipFile(fileobj=compressed).read,
    rb"BZh\d(1AY&SY|\x17rE8P)": lambda compressed: bz2.BZ2File(compressed).read,
    rb"\xfd7zXZ\x00": lambda compressed: lzma.LZMAFile(compressed).read,  # noqa: SIM115
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _zstd,
}


def too_compressed(name: str) -> UserError:
    return UserError(f"{name}: unpacks to over {MAX_EXPANSION} times its size. If you trust it, unpack it yourself.")


def is_compressed(file: IO[bytes]) -> bool:
    """Looks at the first bytes of a seekable file, and rewinds it."""
    head = file.read(16)
    file.seek(0)
    return any(re.match(magic, head) for magic in _DECOMPRESSORS)


def from_chunks(chunks: Iterator[bytes]) -> "io.BufferedReader[Any]":
    """A readable file over an iterator of byte strings."""
    filled = filter(None, chunks)
    return io.BufferedReader(_Stream(lambda _: next(filled, b"")), 2**16)


def decompressed(read: Callable[[int], bytes], name: str) -> "io.BufferedReader[Any]":
    """A stream of the decompressed bytes, or of the bytes themselves if they are not compressed.

    The first bytes tell the compression, since servers and people decompress files without renaming them.
    """
    counter = _Stream(read)
    compressed = io.BufferedReader(counter, 2**16)
    decompressor = next((make for magic, make in _DECOMPRESSORS.items() if re.match(magic, compressed.peek(16))), None)
    if decompressor is None:
        return compressed
    decompress = decompressor(compressed)

    def guarded(size: int) -> bytes:
        if result.count > max_decompressed_bytes(counter.count):
            raise too_compressed(name)
        try:
            return decompress(size)
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
            raise UserError(f"{name}: is damaged or cut off: {error}") from None

    result = _Stream(guarded)
    return io.BufferedReader(result, BLOCK)
