"""The files that a user's code reads as it runs, such as a reward's word list, or a module imported by its name.

No key can hold them, since they are known only then. A manifest records their hashes under `opened`, and a result
whose files have changed since is out of date.
"""

import importlib.util
import inspect
import os
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from pipeline.store.atomic import read_note, write_json
from pipeline.store.code import is_installed
from pipeline.store.hashing import HashCache
from pipeline.store.jobs import SCRATCH, STORE

NOTE = "opened.json"
"""In a job's `work/`, so that checkpoints are known by the files that they were made from."""


def changed_files(opened: Mapping[str, str], hashes: HashCache) -> list[str]:
    return [name for name, digest in opened.items() if not Path(name).is_file() or hashes.hash(Path(name)) != digest]


class _Recorder:
    def __init__(self, code: Collection[Path], note: Path, hashes: HashCache) -> None:
        self.opened: dict[str, str] = read_note(note)
        self._note = note
        self._hashes = hashes
        self._code = {str(path) for path in code}
        self._homes = {Path.cwd(), *(path.parent for path in code)}
        self._settled = set(code)
        """Files that are in the key, that are recorded already, or that the job writes."""

    def _is_the_users(self, path: Path) -> bool:
        if path.is_relative_to(STORE.absolute()) or path.is_relative_to(SCRATCH.absolute()):
            return False
        return any(map(path.is_relative_to, self._homes)) and not any(map(is_installed, path.parents))

    def _is_opened_by_the_user(self) -> bool:
        frame = inspect.currentframe()
        while frame and frame.f_code.co_filename not in self._code:
            frame = frame.f_back
        return frame is not None

    def see(self, path: Path, *, writes: bool) -> None:
        if path.parent.name == "__pycache__":
            if writes:
                return
            with suppress(ValueError):
                path = Path(importlib.util.source_from_cache(str(path)))
        if not (self._is_the_users(path) and self._is_opened_by_the_user()):
            return
        name = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
        is_new = path not in self._settled
        self._settled.add(path)
        if writes and name in self.opened:  # A log or a cache of the code's own.
            del self.opened[name]
            write_json(self._note, self.opened)
        elif is_new and not writes and path.is_file():
            self.opened[name] = self._hashes.hash(path)
            write_json(self._note, self.opened)


_recorders: list[_Recorder] = []


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _recorders and not isinstance(arguments[0], int):
        path, _, flags = arguments
        _recorders[-1].see(Path(os.path.abspath(os.fsdecode(path))), writes=bool(flags & (os.O_WRONLY | os.O_RDWR)))


@cache
def _install_hook() -> None:
    """Python cannot take an audit hook away again."""
    sys.addaudithook(_audit)


@contextmanager
def recording_opened_files(code: Collection[Path], work: Path, hashes: HashCache) -> Iterator[dict[str, str]]:
    """Yields the hashes by name, of what `code` reads in the working directory or in its own folders."""
    recorder = _Recorder(code, work / NOTE, hashes)
    if code:
        _install_hook()
    _recorders.append(recorder)
    try:
        yield recorder.opened
    finally:
        _recorders.pop()
