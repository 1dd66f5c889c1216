"""Atomic writes, which a kill or a full disk cannot leave half done, and other basic file operations."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def files_under(folder: Path) -> dict[str, Path]:
    """Every file below `folder` by its relative name, in sorted order."""
    found = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return dict(sorted(found.items()))


def sync(path: Path) -> None:
    """Flush a file, or every file in a folder, to the disk."""
    for file in files_under(path).values() if path.is_dir() else [path]:
        with file.open("rb") as handle:
            os.fsync(handle.fileno())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path. The file or folder made there becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield scratch
        sync(scratch)
        if path.is_dir():
            remove(path)
        scratch.replace(path)
    finally:
        remove(scratch)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def write_readable_json(path: Path, value: Any) -> None:
    """Like `write_json`, but leaves non-ASCII characters unescaped.

    Don't switch an input of training to it: its bytes would change, and the model would be trained again.
    A lone surrogate cannot be encoded as UTF-8, so it is escaped. Python's escape for it is valid JSON.
    """
    text = json.dumps(value, indent=1, allow_nan=False, ensure_ascii=False)
    write_text(path, text.encode(errors="backslashreplace").decode() + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def read_json_or_empty(path: Path) -> dict[str, Any]:
    """Reads a JSON object that may be absent, such as a cache. Returns {} if the file is missing or damaged."""
    try:
        return dict(read_json(path))
    except (OSError, ValueError, TypeError):
        return {}


def link(source: Path, target: Path) -> None:
    """A hard link, or a copy where the file system has none."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
