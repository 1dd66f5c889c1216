"""Lists the members of ZIP and tar archives. They are read as streams, so no name in an archive becomes a path."""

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

from pipeline.data.formats.compression import decompressed, too_compressed
from pipeline.data.records import max_decompressed_bytes
from pipeline.errors import UserError

MAX_DEPTH = 3
"""How deeply archives may be nested."""
ZIP_ENCRYPTED = 0x1


@dataclass(frozen=True)
class Member:
    name: str
    size: int
    open: Callable[[], IO[bytes]]
    """It works only until the next member is read."""
    skip_reason: str | None


class SizeBudget:
    """Limits how many bytes one file on disk may unpack to, counting all the archives inside it."""

    def __init__(self, file: IO[bytes], display_name: str) -> None:
        self._display_name = display_name
        self._left = max_decompressed_bytes(file.seek(0, io.SEEK_END))
        file.seek(0)

    def spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise too_compressed(self._display_name)


@contextmanager
def reporting_damage(display_name: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, NotImplementedError) as error:
        raise UserError(f"{display_name}: is damaged or cut off, or packed in an unknown way: {error}") from None


def _clean_name(name: str) -> str:
    clean = posixpath.normpath(name.replace("\\", "/")).lstrip("/")
    return clean.encode(errors="surrogateescape").decode(errors="backslashreplace")


def zip_members(file: IO[bytes], display_name: str, budget: SizeBudget) -> Iterator[Member]:
    archive = zipfile.ZipFile(file)
    budget.spend(sum(member.file_size for member in archive.infolist()))
    for member in sorted(archive.infolist(), key=lambda member: member.filename):
        if not member.is_dir():
            is_link = member.external_attr >> 28 == 0xA
            skip_reason = "with a password" if member.flag_bits & ZIP_ENCRYPTED else "link" if is_link else None
            yield Member(_clean_name(member.filename), member.file_size, partial(archive.open, member), skip_reason)


class _WholeHeader(tarfile.TarInfo):
    """Raises for a damaged or missing header, which `tarfile` would take for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "_WholeHeader":
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise  # The block of zeros that ends a whole archive.
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(str(error)) from None


def tar_members(file: IO[bytes], display_name: str, budget: SizeBudget) -> Iterator[Member]:
    with tarfile.open(fileobj=decompressed(file.read, display_name), mode="r|", tarinfo=_WholeHeader) as archive:
        while member := archive.next():
            budget.spend(member.size)
            if not member.isdir():
                content = partial(archive.extractfile, member)
                yield Member(_clean_name(member.name), member.size, content, None if member.isfile() else "link")  # type: ignore[arg-type]


MEMBERS = {"zip": zip_members, "tar": tar_members}
