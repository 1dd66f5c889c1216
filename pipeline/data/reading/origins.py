"""Opens each kind of source as a sequence of files of records."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.config.data import Source
from pipeline.config.file_types import COMPRESSIONS, format_of
from pipeline.data.reading import hub, synthetic
from pipeline.data.reading.json_records import read_json
from pipeline.data.reading.layouts import candidates
from pipeline.data.reading.plain_text import read_text
from pipeline.data.reading.records import Record
from pipeline.data.reading.streams import read_lines, unpacked
from pipeline.data.reading.tables import read_delimited, read_parquet
from pipeline.data.reading.tasks import QUESTIONS
from pipeline.errors import UserError


@dataclass(frozen=True)
class Origin:
    name: str
    """As stored with each document: no absolute path."""
    shown: str
    """As messages name it."""
    records: Iterator[Record]
    plain: bool = False
    """The records are plain text."""


def _parse(read: Callable[[int], bytes], name: str, shown: str, source: Source, role: str) -> Iterator[Record]:
    kind, stream = source.format or format_of(name), unpacked(read, shown)
    if kind == "parquet":
        with tempfile.TemporaryFile() as copy:  # Parquet is read from its end.
            shutil.copyfileobj(stream, copy)
            yield from read_parquet(copy, shown)
        return
    lines = read_lines(stream, shown, source.encoding)
    if kind == "text":
        yield from read_text(lines, source.separator)
    elif kind in ("json", "jsonl"):
        yield from read_json(lines, shown, expect_lines=kind == "jsonl")
    else:

        def is_header(cells: list[str]) -> bool:
            if role in ("preferences", "task"):
                return bool({"chosen", "sentence_good", "good", *QUESTIONS} & {cell.strip().lower() for cell in cells})
            return bool(candidates(cells, chats=role == "chats", chosen=source.text_column))

        yield from read_delimited(lines, shown, tabs=kind == "tsv", is_header=is_header)


def _read_file(path: Path, source: Source, role: str) -> Iterator[Record]:
    with path.open("rb") as file:
        if (source.format or format_of(path.name)) == "parquet" and path.suffix.lower() not in COMPRESSIONS:
            yield from read_parquet(file, str(path))
        else:
            yield from _parse(file.read, path.name, str(path), source, role)


def _read_url(source: Source, role: str, work: Path, facts: dict[str, Any]) -> Iterator[Record]:
    from pipeline.data.reading.urls import download

    digest = hashlib.sha256()

    def chunks() -> Iterator[bytes]:
        for chunk in download(source.url or "", source.label):
            digest.update(chunk)
            yield chunk
        facts["sha256"] = digest.hexdigest()

    stream = chunks()
    if not source.sha256:
        yield from _parse(lambda _: next(stream, b""), source.label, source.label, source, role)
        return
    with tempfile.TemporaryFile(dir=work) as copy:  # Nothing is parsed before all of it has been checked.
        copy.writelines(stream)
        if facts["sha256"] != source.sha256.lower():
            raise UserError(f"{source.label}: has sha256 {facts['sha256']}, but the config gives {source.sha256}")
        copy.seek(0)
        yield from _parse(copy.read, source.label, source.label, source, role)


def open_source(
    source: Source, files: Mapping[str, Path], role: str, work: Path, facts: dict[str, Any]
) -> Iterator[Origin]:
    """`facts` receives what identifies remote data: its revision or its checksum."""
    if source.synthetic:
        yield Origin(source.label, source.label, synthetic.generate(source.synthetic, source.max_documents))
    elif source.hub:
        revision = hub.resolve_revision(source, work)
        facts |= {"revision": revision} if revision else {}
        yield Origin(source.split, source.label, hub.read_hub(source, revision, work))
    elif source.url:
        plain = (source.format or format_of(source.label)) == "text"
        yield Origin(source.label.rpartition("/")[2], source.label, _read_url(source, role, work, facts), plain)
    else:
        for name, path in files.items():
            yield Origin(name, str(path), _read_file(path, source, role), (source.format or format_of(name)) == "text")
