"""Reads a source as the ingest stage does."""

import json
import tempfile
from pathlib import Path

from pipeline.config.data import Source
from pipeline.data.ingest import Ingest
from pipeline.data.reader import SourceReader
from pipeline.data.schemas.parser import RecordParser
from pipeline.data.sources.listing import list_files


def read(path=None, role="validation", include_reasoning=False, **settings):
    """The documents, the counts and the read statistics. The default role keeps documents whole."""
    source = Source(path=path and str(path), **settings)
    files = list_files(source, "data.text", role).files if source.path and not source.url else {}
    with tempfile.TemporaryDirectory() as work:
        reader = SourceReader(source, role, Path(work))
        reading = Ingest(reader, include_reasoning=include_reasoning)
        return list(reading.documents(files)), reading.counts(required=True) | reader.remote, reader.stats


def ingest(path=None, **settings):
    return read(path, **settings)[:2]


def example(record, role):
    """The one example of a record."""
    (found,) = RecordParser(role, {}).read(record)
    return found


def texts(path=None, **settings):
    return [document.text for document in ingest(path, **settings)[0]]


def chats(path, **settings):
    return [json.loads(text) for text in texts(path, role="chats", **settings)]


def save(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name
