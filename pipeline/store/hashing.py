"""Hashes of values and files, with a cache so that a big file is read once."""

import hashlib
import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.errors import UserError
from pipeline.store.atomic import read_json_or_empty, write_text


def hash_value(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class HashCache:
    """Caches a file's hash by its inode, size, mtime and ctime. Unlike the mtime, the ctime cannot be set back."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "hashes.json"
        self._known = read_json_or_empty(self._path)
        self._new: dict[str, Any] = {}

    def hash(self, path: Path) -> str:
        try:
            status = path.stat()
            identity = f"{status.st_ino}:{path.name}"
            stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
            known = self._known.get(identity)
            if known and known[:3] == stamp:
                return str(known[3])
            # A write within the same tick of the file system's clock would leave the stamp unchanged.
            tick = 2e9 if status.st_ctime_ns % 1_000_000_000 == 0 else 2e7
            settled = time.time_ns() - status.st_ctime_ns > tick
            digest = hash_file(path)
        except OSError as error:
            raise UserError(f"{path}: cannot read it: {error.strerror}") from None
        if settled:
            self._known[identity] = self._new[identity] = [*stamp, digest]
        return digest

    def save(self) -> None:
        """Two processes may race here. If so, some files are merely hashed again later."""
        if self._new:
            with suppress(OSError):
                write_text(self._path, json.dumps(read_json_or_empty(self._path) | self._new))
            self._new = {}
