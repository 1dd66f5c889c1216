"""The files that a user's code reads as it runs, such as a reward's word list, or a module imported by its name.

No key can hold them, since they are known only then. A manifest records their hashes under `opened`, and a result
whose files have changed since is out of date.
"""

import ast
import importlib.util
import inspect
import itertools
import os
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from pipeline.store.atomic import read_note, write_json
from pipeline.store.code import is_installed, is_ours
from pipeline.store.hashing import HashCache, hash_value
from pipeline.store.jobs import portable

NOTE = "opened.json"
"""In a job's `work/`, so that checkpoints are known by the files that they were made from."""


LISTING_EVENTS = ("os.listdir", "os.scandir")
STANDARD_LIBRARY = os.path.dirname(os.__file__)


def _digest(path: Path, hashes: HashCache) -> str | None:
    """Of a file's bytes, or of the names in a folder."""
    if path.is_dir():
        return hash_value(sorted(set(os.listdir(path)) - {"__pycache__"}))
    return hashes.hash(path) if path.is_file() else None


def changed_files(opened: Mapping[str, str], hashes: HashCache) -> list[str]:
    return [name for name, digest in opened.items() if _digest(Path(name), hashes) != digest]


def _named_files(module: Path) -> Iterator[Path]:
    """Those that a string in it names. Libraries such as Arrow and SQLite open files where Python doesn't see it."""
    for node in ast.walk(ast.parse(module.read_bytes())):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            places = (os.path.abspath(os.path.join(folder, node.value)) for folder in ("", module.parent))
            yield from map(Path, filter(os.path.isfile, places))


def _callers() -> Iterator[str]:
    """The files of the frames that led to this event, the nearest first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_filename != __file__:
            yield frame.f_code.co_filename


def _is_standard_library(file: str) -> bool:
    return file.startswith(("<frozen", STANDARD_LIBRARY)) and "site-packages" not in file


def _may_be_data(path: Path, name: str) -> bool:
    """It is no part of Python, a library or the system, and lies in no hidden folder such as the store or a cache."""
    is_system = any(map(path.is_relative_to, (STANDARD_LIBRARY, "/proc", "/sys")))
    is_library = is_ours(path) or any(map(is_installed, (path, *path.parents)))
    return not (is_system or is_library or any(folder.startswith(".") for folder in Path(name).parts[:-1]))


class _Recorder:
    def __init__(self, code: Collection[Path], note: Path, hashes: HashCache) -> None:
        self.opened: dict[str, str] = read_note(note)
        self._note = note
        self._hashes = hashes
        self._code = {str(path) for path in code}
        self._homes = {Path.cwd(), *(path.parent for path in code)}
        self._settled = {*code, *self._homes}
        """What is in the key, is recorded already, or is written by the job. Imports list the `_homes`."""
        for module in (path for path in code if path.suffix == ".py"):
            for path in _named_files(module):
                self._record(path, writes=False)

    def _is_the_users(self, path: Path) -> bool:
        """Their code opened it itself, or through a library if it lies in their folders."""
        callers = list(_callers())
        if self._code.isdisjoint(callers):
            return False
        if any(map(path.is_relative_to, self._homes)):
            return True
        is_import = callers[0].startswith("<frozen importlib")
        return not is_import and next(itertools.filterfalse(_is_standard_library, callers)) in self._code

    def _record(self, path: Path, *, writes: bool) -> None:
        name = portable(path)
        if not _may_be_data(path, name):
            return
        is_new = path not in self._settled
        self._settled.add(path)
        if writes and name in self.opened:  # A log or a cache of the code's own.
            del self.opened[name]
            write_json(self._note, self.opened)
        elif is_new and not writes and (digest := _digest(path, self._hashes)):
            self.opened[name] = digest
            write_json(self._note, self.opened)

    def see(self, path: Path, *, writes: bool) -> None:
        if path.parent.name == "__pycache__":
            if writes:
                return
            with suppress(ValueError):
                path = Path(importlib.util.source_from_cache(str(path)))
        if self._is_the_users(path):
            self._record(path, writes=writes)


_recorders: list[_Recorder] = []


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if _recorders and (event == "open" or event in LISTING_EVENTS) and isinstance(arguments[0], str | bytes | Path):
        writes = event == "open" and bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
        _recorders[-1].see(Path(os.path.abspath(os.fsdecode(arguments[0]))), writes=writes)


@cache
def _install_hook() -> None:
    """Python cannot take an audit hook away again."""
    sys.addaudithook(_audit)


@contextmanager
def recording_opened_files(code: Collection[Path], work: Path, hashes: HashCache) -> Iterator[dict[str, str]]:
    """Yields the hashes by name, of the files that `code` reads or names, and of the folders that it lists."""
    recorder = _Recorder(code, work / NOTE, hashes)
    if code:
        _install_hook()
    _recorders.append(recorder)
    try:
        yield recorder.opened
        # A temporary file, or a folder that the code writes into, is no input.
        for name in changed_files(recorder.opened, hashes):
            if not Path(name).is_file():
                del recorder.opened[name]
    finally:
        _recorders.pop()
