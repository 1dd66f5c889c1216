"""Records the files that the user's code reads while a job runs, such as a reward function's word list.

They cannot be part of the job's key, since planning doesn't know them. Instead the manifest lists their hashes under
`opened`, and the job runs again when one of them has changed.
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

from pipeline.store.atomic import read_json_or_empty, write_json
from pipeline.store.code import is_installed, is_ours
from pipeline.store.hashing import HashCache, hash_value
from pipeline.store.jobs import portable

NOTE = "opened.json"
"""The record so far, in a job's `work/`. The job resumes from its checkpoints only if these files are unchanged."""
LISTING_EVENTS = ("os.listdir", "os.scandir")
STANDARD_LIBRARY = os.path.dirname(os.__file__)


def _digest(path: Path, hashes: HashCache) -> str | None:
    """The hash of a file's bytes, or of the names in a folder. None if the path is neither."""
    if path.is_dir():
        return hash_value(sorted(set(os.listdir(path)) - {"__pycache__"}))
    return hashes.hash(path) if path.is_file() else None


def changed_files(opened: Mapping[str, str], hashes: HashCache) -> list[str]:
    return [name for name, digest in opened.items() if _digest(Path(name), hashes) != digest]


def _named_files(module: Path) -> Iterator[Path]:
    """The files that string literals in the module name. Arrow and SQLite open files without an audit event."""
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
    """False for files of Python, libraries and the system, and for hidden folders such as the store or a cache."""
    is_system = any(map(path.is_relative_to, (STANDARD_LIBRARY, "/proc", "/sys")))
    is_library = is_ours(path) or any(map(is_installed, (path, *path.parents)))
    return not (is_system or is_library or any(folder.startswith(".") for folder in Path(name).parts[:-1]))


class _Recorder:
    def __init__(self, code: Collection[Path], note: Path, hashes: HashCache) -> None:
        self.opened: dict[str, str] = read_json_or_empty(note)
        self._note = note
        self._hashes = hashes
        self._code = {str(path) for path in code}
        self._user_folders = {Path.cwd(), *(path.parent for path in code)}
        self._skipped = {*code, *self._user_folders}
        """Paths not to record: those in the key, already seen, or written by the job, and folders that imports list."""
        for module in (path for path in code if path.suffix == ".py"):
            for path in _named_files(module):
                self._record(path, writes=False)

    def _is_opened_by_user_code(self, path: Path) -> bool:
        """An access through a library counts only if the file lies in one of the user's folders."""
        callers = list(_callers())
        if self._code.isdisjoint(callers):
            return False
        if any(map(path.is_relative_to, self._user_folders)):
            return True
        is_import = callers[0].startswith("<frozen importlib")
        return not is_import and next(itertools.filterfalse(_is_standard_library, callers)) in self._code

    def _record(self, path: Path, *, writes: bool) -> None:
        name = portable(path)
        if not _may_be_data(path, name):
            return
        is_new = path not in self._skipped
        self._skipped.add(path)
        if writes and name in self.opened:  # The code writes it, so it is a log or a cache and not an input.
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
        if self._is_opened_by_user_code(path):
            self._record(path, writes=writes)


_recorders: list[_Recorder] = []


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if _recorders and (event == "open" or event in LISTING_EVENTS) and isinstance(arguments[0], str | bytes | Path):
        writes = event == "open" and bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
        _recorders[-1].see(Path(os.path.abspath(os.fsdecode(arguments[0]))), writes=writes)


@cache
def _install_hook() -> None:
    """Installs it once per process, since an audit hook cannot be removed."""
    sys.addaudithook(_audit)


@contextmanager
def recording_opened_files(code: Collection[Path], work: Path, hashes: HashCache) -> Iterator[dict[str, str]]:
    """Yields a dictionary that collects the hashes of the files that `code` reads or names, and folders it lists."""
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
