"""Reads a source as the ingest stage does."""

import json
import tempfile
from pathlib import Path

from pipeline.config.data import Source
from pipeline.data.reading.ingest import Ingest
from pipeline.data.reading.listing import list_files
from pipeline.data.reading.origins import open_source


def ingest(path=None, role="validation", **settings):
    """The documents and the counts. The default role keeps documents whole."""
    source = Source(path=path and str(path), **settings)
    files = list_files(source, "data.text").files if source.path and not source.url else {}
    reader, remote = Ingest(source, role), {}
    with tempfile.TemporaryDirectory() as work:
        documents = list(reader.documents(open_source(source, files, role, Path(work), remote)))
    return documents, reader.counts(required=True) | remote


def texts(path=None, **settings):
    return [document.text for document in ingest(path, **settings)[0]]


def chats(path, **settings):
    return [json.loads(text) for text in texts(path, role="chats", **settings)]


def save(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name
