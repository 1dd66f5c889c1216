"""Copies a published file that the user has edited to NAME.edited, before it is replaced or removed."""

import filecmp
import itertools
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

from pipeline.store.atomic import read_note, replacing
from pipeline.store.hashing import hash_file


def edited_name(path: Path, content: Path) -> Path:
    """NAME.edited, or NAME.edited.2 and so on: the first that is free, or that has this content already."""
    suffixes = itertools.chain([""], (f".{number}" for number in itertools.count(2)))
    names = (path.with_name(f"{path.name}.edited{suffix}") for suffix in suffixes)
    return next(name for name in names if not name.exists() or filecmp.cmp(name, content, shallow=False))


def _is_linked_from_the_store(path: Path) -> bool:
    """Such a file is large and read-only, and an editor that replaces it breaks the link."""
    status = path.stat()
    return status.st_nlink > 1 and not status.st_mode & 0o222


def keep_edits(paths: Iterable[Path], manifest: Path, stored_digests: Collection[str]) -> None:
    """A file counts as edited if neither the folder's manifest nor the store knows its bytes."""
    known = {*read_note(manifest).get("outputs", {}).values(), *stored_digests}
    for path in sorted(set(paths) - {manifest}):
        if not path.is_file() or _is_linked_from_the_store(path) or hash_file(path) in known:
            continue
        if not (copy := edited_name(path, path)).exists():
            with replacing(copy) as scratch:
                shutil.copyfile(path, scratch)
            print(f"[publish] {path} was edited. Your version is kept as {copy.name}.")
