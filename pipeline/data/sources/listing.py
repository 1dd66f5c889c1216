"""Finds the files that a local source names, and counts those that it skips."""

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from pipeline.config.data import Source
from pipeline.config.file_types import PLAIN, format_in, unsupported
from pipeline.config.urls import without_secrets
from pipeline.data.records import TEXT_SCHEMAS, FileTally
from pipeline.errors import UserError
from pipeline.store.jobs import STORE


@dataclass
class Listing:
    files: dict[str, Path] = field(default_factory=dict)
    """The files to read, by their paths below the source's folder, in sorted order."""
    skipped: FileTally = field(default_factory=FileTally)


def _is_hidden(name: str) -> bool:
    """Whether a name is that of a hidden file, an Office lock file, or a folder that a tool leaves behind."""
    return name.startswith((".", "~$")) or name in ("__MACOSX", "__pycache__", "node_modules")


def _is_excluded(name: str, source: Source) -> bool:
    """Whether an `exclude` pattern matches the file's name, one of its folders or its path."""
    path = PurePosixPath(name)
    forms = [name, f"/{name}", *path.parts, *map(str, path.parents[:-1]), str(PurePosixPath(source.path or "") / name)]
    return any(fnmatchcase(form, pattern.rstrip("/")) for pattern in source.exclude for form in forms)


def reason_to_skip(name: str, kind: str | None, source: Source, target_schema: str) -> str | None:
    """Why a file in a folder or an archive is not read, or None if it is. `kind` is its format."""
    path = PurePosixPath(name)
    if any(_is_hidden(part) for part in path.parts if part != ".."):
        return "hidden"
    if source.exclude and _is_excluded(name, source):
        return "excluded"
    if kind is None:
        return f"unsupported {path.suffix.lower()}" if path.suffix else "without an extension"
    return f"{path.suffix.lower()} without records" if kind in PLAIN and target_schema not in TEXT_SCHEMAS else None


def _is_results(folder: Path) -> bool:
    return folder.name == "results" or folder.resolve() == STORE.parent.resolve()


class _Search:
    """Walks folders. It follows symbolic links, but enters no folder twice for the same part of a glob."""

    def __init__(self) -> None:
        self.skipped = FileTally()
        self._visited: set[tuple[Path, int]] = set()
        self._refused: set[Path] = set()

    def _refuse(self, reason: str, path: Path) -> None:
        if path not in self._refused:
            self._refused.add(path)
            self.skipped.add(reason, path.name)

    def _children(self, folder: Path, pattern: str) -> Iterator[Path]:
        try:
            names = sorted(name for name in os.listdir(folder) if fnmatchcase(name, pattern))
        except OSError as error:
            raise UserError(f"{folder}: cannot read it: {error.strerror}") from None
        for child in map(folder.joinpath, names):
            if _is_hidden(child.name):
                self._refuse("hidden", child)
            elif child.is_dir() and _is_results(child):
                self._refuse("results folder", child)
            else:
                yield child

    def files(self, path: Path, parts: tuple[str, ...] = (), *, whole_folders: bool = True) -> Iterator[Path]:
        """Yields the files below `path` that the remaining parts of a glob match."""
        if not path.is_dir():
            if not parts:
                yield path
        elif (path.resolve(), len(parts)) in self._visited:
            self._refuse("linked twice", path)
        elif parts or whole_folders:
            self._visited.add((path.resolve(), len(parts)))
            yield from self._inside(path, parts, whole_folders=whole_folders)

    def _inside(self, folder: Path, parts: tuple[str, ...], *, whole_folders: bool) -> Iterator[Path]:
        if parts in ((), ("**",)):
            for child in self._children(folder, "*"):
                yield from self.files(child)
        elif parts[0] == "**":
            yield from self._inside(folder, parts[1:], whole_folders=False)
            for child in self._children(folder, "*"):
                yield from self.files(child, parts)
        else:
            for child in [folder / ".."] if parts[0] == ".." else self._children(folder, parts[0]):
                yield from self.files(child, parts[1:], whole_folders=whole_folders)


def _expand(pattern: Path, search: _Search) -> tuple[Path, list[Path]]:
    """Returns the folder that a glob starts from, and the files that it matches."""
    base = pattern.parent
    while glob.has_magic(str(base)) and not base.is_dir():
        base = base.parent
    found = set(search.files(base, pattern.relative_to(base).parts))
    return base, sorted(found, key=str if "**" in pattern.parts else None)


def list_files(source: Source, key: str, target_schema: str = "text") -> Listing:
    """Lists a source's files. A path that exists is never treated as a glob. `key` names the source in errors."""
    path = Path(os.path.expanduser(source.path or ""))
    if path.is_file():
        if path.stat().st_size == 0:
            raise UserError(f"{key}: {path} is empty")
        if not format_in(source, path.name):
            raise UserError(f"{key}: {unsupported(str(path))}")
        return Listing({path.name: path})
    if "://" in (source.path or "") and not path.is_dir():
        raise UserError(
            f"{key}: {without_secrets(source.path or '')}: only http and https URLs can be read. Download it first."
        )
    search = _Search()
    if path.is_dir():
        base = path
        found = list(search.files(path))
    elif glob.has_magic(str(path)):
        base, found = _expand(path, search)
    else:
        raise UserError(f"{key}: {path} does not exist, or is not a regular file. Paths are relative to {Path.cwd()}.")
    listing = Listing(skipped=search.skipped)
    for file in found:
        name = os.fsencode(file.relative_to(base).as_posix()).decode(errors="backslashreplace")
        if reason := reason_to_skip(name, format_in(source, name), source, target_schema):
            listing.skipped.add(reason, name)
        elif not file.is_file():
            listing.skipped.add("broken link or special file", name)
        elif file.stat().st_size == 0:
            listing.skipped.add("empty", name)
        else:
            listing.files[name] = file
    if not listing.files:
        detail = f" (skipped: {listing.skipped})" if listing.skipped.counts else ""
        raise UserError(f"{key}: no file to read in {path}{detail}")
    return listing


def visible_files(path: Path) -> dict[str, Path]:
    """A file, or the files of a model, tokenizer or data set folder, without hidden ones."""
    if path.is_file():
        return {path.name: path}
    return {file.relative_to(path).as_posix(): file for file in _Search().files(path) if file.is_file()}
