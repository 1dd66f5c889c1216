"""One interface to a source's files, whether they are on disk, behind a URL or in an archive."""

import io
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO

from pipeline.config.data import Source
from pipeline.config.file_types import ARCHIVES, format_in, format_of
from pipeline.data.formats.compression import decompressed, is_compressed
from pipeline.data.records import FileTally
from pipeline.data.sources.archives import MAX_DEPTH, MEMBERS, SizeBudget, reporting_damage
from pipeline.data.sources.listing import reason_to_skip
from pipeline.errors import UserError

HELD_IN_MEMORY = 4 * 2**20


@dataclass(frozen=True)
class File:
    name: str
    display_name: str
    format: str
    open: Callable[[], IO[bytes]]
    is_one_pass: bool = False
    """Whether it is a stream that cannot seek, and must be read before the next file is opened."""


@contextmanager
def with_random_access(file: File, *, unpack: bool = True) -> Iterator[IO[bytes]]:
    """Opens a file so that it can seek, as Parquet and ZIP need. A stream is first copied to a temporary file."""
    with file.open() as stream:
        if not file.is_one_pass and not (unpack and is_compressed(stream)):
            yield stream
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(decompressed(stream.read, file.display_name) if unpack else stream, copy)
            copy.seek(0)
            yield copy


def without_archives(
    file: File, source: Source, target_schema: str, skipped: FileTally, budget: SizeBudget | None = None, depth: int = 1
) -> Iterator[File]:
    """Yields the file itself or, if it is an archive, the files in it."""
    if file.format not in ARCHIVES:
        yield file
        return
    if depth > MAX_DEPTH:
        raise UserError(f"{file.display_name}: archives may be nested only {MAX_DEPTH} deep. Unpack the outer ones.")
    with reporting_damage(file.display_name), with_random_access(file, unpack=False) as stream:
        budget = budget or SizeBudget(stream, file.display_name)
        for member in MEMBERS[file.format](stream, file.display_name, budget):
            name = f"{file.name}/{member.name}"
            kind = format_of(member.name) if source.format in ARCHIVES else format_in(source, member.name)
            reason = reason_to_skip(member.name, kind, source, target_schema) or member.skip_reason
            if reason or not member.size:
                skipped.add(reason or "empty", name)
                continue
            is_one_pass = member.size > HELD_IN_MEMORY
            content = member.open if is_one_pass else partial(io.BytesIO, member.open().read())
            inner = File(name, f"{file.display_name}/{member.name}", kind or "", content, is_one_pass)
            yield from without_archives(inner, source, target_schema, skipped, budget, depth + 1)
