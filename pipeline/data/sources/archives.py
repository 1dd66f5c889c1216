"""The members of ZIP and tar archives. They are read as streams, so no name in an archive becomes a path."""

import io
import lzma
import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO

from pipeline.data.formats.compression import decompressed
from pipeline.data.records import MAX_EXPANSION, max_decompressed_bytes
from pipeline.errors import UserError

MAX_DEPTH = 3
"""An archive in an archive in an archive."""
ZIP_ENCRYPTED = 0x1


@dataclass(frozen=True)
class Member:
    name: str
    size: int
    open: Callable[[], IO[bytes]]
    """Works only until the next member is asked for."""
    obstacle: str | None


class Allowance:
    """What one file on disk may unpack to, with all the archives in it."""

    def __init__(self, file: IO[bytes], display_name: str) -> None:
        self._display_name = display_name
        self._left = max_decompressed_bytes(file.seek(0, io.SEEK_END))
        file.seek(0)

    def spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise UserError(
                f"{self._display_name}: unpacks to over {MAX_EXPANSION} times its size. If that is right, unpack it yourself."
            )


@contextmanager
def naming_damage(display_name: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, NotImplementedError) as error:
        raise UserError(f"{display_name}: is damaged or cut off, or packed in an unknown way: {error}") from None


def _plain(name: str) -> str:
    clean = posixpath.normpath(name.replace("\\", "/")).lstrip("/")
    return clean.encode(errors="surrogateescape").decode(errors="backslashreplace")


def zip_members(file: IO[bytes], display_name: str, allowance: Allowance) -> Iterator[Member]:
    archive = zipfile.ZipFile(file)
    allowance.spend(sum(member.file_size for member in archive.infolist()))
    for member in sorted(archive.infolist(), key=lambda member: member.filename):
        if not member.is_dir():
            is_link = member.external_attr >> 28 == 0xA
            obstacle = "with a password" if member.flag_bits & ZIP_ENCRYPTED else "link" if is_link else None
            yield Member(_plain(member.filename), member.file_size, partial(archive.open, member), obstacle)


class _WholeHeader(tarfile.TarInfo):
    """`tarfile` takes a damaged or missing header for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "_WholeHeader":
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise  # The block of zeros that ends a whole archive.
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(str(error)) from None


def tar_members(file: IO[bytes], display_name: str, allowance: Allowance) -> Iterator[Member]:
    with tarfile.open(fileobj=decompressed(file.read, display_name), mode="r|", tarinfo=_WholeHeader) as archive:
        while member := archive.next():
            allowance.spend(member.size)
            if not member.isdir():
                content = partial(archive.extractfile, member)
                yield Member(_plain(member.name), member.size, content, None if member.isfile() else "link")  # type: ignore[arg-type]


MEMBERS = {"zip": zip_members, "tar": tar_members}
