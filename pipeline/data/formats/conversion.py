"""Converts documents to text on several cores, and caches each text so that no file is converted twice."""

import hashlib
import importlib.metadata
import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import cache
from pathlib import Path

from pipeline.data.formats import converters, markup, text_encoding
from pipeline.data.records import SkippedError
from pipeline.errors import MalformedError, UserError
from pipeline.store.atomic import read_json_or_empty, write_json
from pipeline.store.hashing import hash_value

# Starting a worker takes as long as converting about this many files.
FILES_BEFORE_WORKERS = 8
_CODE_HASH = hashlib.sha256(
    b"".join(Path(module.__file__ or "").read_bytes() for module in (converters, markup, text_encoding))
).hexdigest()
Outcome = dict[str, str]
"""The result of a conversion. It has one key: `text`, `skipped` or `malformed`."""


@cache
def _version() -> str:
    return hash_value([_CODE_HASH, *map(importlib.metadata.version, converters.LIBRARIES)])


def _convert(kind: str, data: bytes, encoding: str | None, code: str) -> Outcome:
    if code != _CODE_HASH:
        raise UserError("the code that converts documents changed while the run was under way. Repeat the command.")
    try:
        text = converters.CONVERTERS[kind](data, encoding)
    except SkippedError as reason:
        return {"skipped": str(reason)}
    except (MemoryError, ImportError):
        raise
    except Exception as error:  # The libraries raise many types for a damaged file.
        return {"malformed": f"cannot be read as {kind.upper()}: {str(error)[:200]}"}
    return {"text": text} if text.strip() else {"skipped": "without text"}


def _end_with_the_parent() -> None:
    """Makes a worker exit when its parent does. It would otherwise outlive a job that is killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class Conversion:
    def __init__(self, workers: int, folder: Path | None) -> None:
        """`folder` is the cache of converted texts."""
        self._workers = workers
        self._folder = folder
        self._pool: ProcessPoolExecutor | None = None
        self.converted = 0
        self.reused = 0

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def _submit(self, kind: str, data: bytes, encoding: str | None) -> Callable[[], Outcome]:
        self.converted += 1
        if self._workers == 1 or self.converted <= FILES_BEFORE_WORKERS:
            return lambda: _convert(kind, data, encoding, _CODE_HASH)
        if self._pool is None:
            self._pool = ProcessPoolExecutor(self._workers, multiprocessing.get_context("spawn"), _end_with_the_parent)
        return self._pool.submit(_convert, kind, data, encoding, _CODE_HASH).result

    def start(
        self, kind: str, data: bytes, encoding: str | None, display_name: str
    ) -> Callable[[], str | MalformedError]:
        """Starts converting a file, and returns a function that waits for its text.

        That function raises `SkippedError` if the file has no text.
        """
        key = hash_value([_version(), kind, encoding, hashlib.sha256(data).hexdigest()])
        path = self._folder and self._folder / key[:2] / f"{key[2:32]}.json"
        cached = read_json_or_empty(path) if path else {}
        self.reused += bool(cached)
        wait = (lambda: cached) if cached else self._submit(kind, data, encoding)

        def text() -> str | MalformedError:
            try:
                outcome = wait()
            except BrokenProcessPool:
                raise UserError(f"{display_name}: the converter crashed on this file or one just after it") from None
            if path and not cached and "malformed" not in outcome:
                with suppress(OSError):
                    write_json(path, outcome)
            if "skipped" in outcome:
                raise SkippedError(outcome["skipped"])
            return outcome["text"] if "text" in outcome else MalformedError(outcome["malformed"])

        return text
