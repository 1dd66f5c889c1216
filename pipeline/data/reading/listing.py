"""Finds the files that a local source names, and counts those that it skips."""

import glob
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from pipeline.config.data import Source
from pipeline.config.file_types import format_of, unsupported
from pipeline.errors import UserError
from pipeline.store.jobs import STORE


@dataclass
class Listing:
    files: dict[str, Path] = field(default_factory=dict)
    """By their names below the source's folder, in sorted order."""
    skipped: Counter[str] = field(default_factory=Counter)

    def describe_skipped(self) -> str:
        return ", ".join(f"{count} {reason}" for reason, count in sorted(self.skipped.items()))


def _is_excluded(name: str, source: Source) -> bool:
    """A pattern matches the path below the source or as the config spells it, or any name or folder in it."""
    path = PurePosixPath(name)
    forms = [name, f"/{name}", *path.parts, *map(str, path.parents[:-1]), str(PurePosixPath(source.path or "") / name)]
    return any(fnmatchcase(form, pattern.rstrip("/")) for pattern in source.exclude for form in forms)


def _is_results(folder: Path) -> bool:
    return folder.name == "results" or folder.resolve() == STORE.parent.resolve()


def _walk(folder: Path, skipped: Counter[str], visited: set[Path]) -> Iterator[Path]:
    if folder.resolve() in visited:
        skipped["linked twice"] += 1
        return
    visited.add(folder.resolve())
    try:
        children = sorted(folder.iterdir())
    except OSError as error:
        raise UserError(f"{folder}: cannot read it: {error.strerror}") from None
    for child in children:
        if child.name.startswith((".", "~$")) or child.name in ("__MACOSX", "__pycache__"):
            skipped["hidden"] += 1
        elif not child.is_dir():
            yield child
        elif _is_results(child):
            skipped["results folder"] += 1
        else:
            yield from _walk(child, skipped, visited)


def _expand(pattern: Path, skipped: Counter[str]) -> tuple[Path, list[Path]]:
    """The folder that a glob starts from, and the files that it matches."""
    base = pattern.parent
    while glob.has_magic(str(base)) and not base.is_dir():
        base = base.parent
    files: dict[Path, None] = {}
    for match in sorted(glob.glob(str(pattern.relative_to(base)), root_dir=base, recursive=True, include_hidden=True)):
        path, parts = base / match, Path(match).parts
        if any(part.startswith(".") for part in parts):
            skipped["hidden"] += parts[-1].startswith(".") or path.is_file()
        elif any(_is_results(base.joinpath(*parts[:depth])) for depth in range(1, len(parts) + path.is_dir())):
            skipped["in a results folder"] += path.is_file()
        elif not path.is_dir():
            files[path] = None
        elif "**" not in pattern.parts:
            files |= dict.fromkeys(_walk(path, skipped, set()))
    return base, list(files)


def list_files(source: Source, key: str) -> Listing:
    """A path that exists is taken literally, whatever characters it holds."""
    path, listing = Path(os.path.expanduser(source.path or "")), Listing()
    if path.is_file():
        if path.stat().st_size == 0:
            raise UserError(f"{key}: {path} is empty")
        if not (source.format or format_of(path.name)):
            raise UserError(f"{key}: {unsupported(str(path))}")
        return Listing({path.name: path})
    if path.is_dir():
        base, found = path, list(_walk(path, listing.skipped, set()))
    elif glob.has_magic(str(path)):
        base, found = _expand(path, listing.skipped)
    else:
        raise UserError(f"{key}: {path} does not exist, or is no regular file. Paths are relative to {Path.cwd()}.")
    for file in found:
        name = os.fsencode(file.relative_to(base).as_posix()).decode(errors="backslashreplace")
        if _is_excluded(name, source):
            listing.skipped["excluded"] += 1
        elif not (source.format or format_of(name)):
            listing.skipped["unsupported"] += 1
        elif not file.is_file():
            listing.skipped["broken link or special file"] += 1
        elif file.stat().st_size == 0:
            listing.skipped["empty"] += 1
        else:
            listing.files[name] = file
    listing.skipped = +listing.skipped
    if not listing.files:
        detail = f" (skipped: {listing.describe_skipped()})" if listing.skipped else ""
        raise UserError(f"{key}: no file to read in {path}{detail}")
    return listing


def visible_files(path: Path) -> dict[str, Path]:
    """A file, or the files of a model, tokenizer or data set folder, without hidden ones."""
    if path.is_file():
        return {path.name: path}
    return {file.relative_to(path).as_posix(): file for file in _walk(path, Counter(), set()) if file.is_file()}
