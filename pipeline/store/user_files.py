"""Protects the user's work under `results/` when a result is published again.

A published file that the user edited is copied to NAME.edited. Files that the user added to a published folder are
parked in the store and moved back afterwards, because Snakemake empties an output folder before its job starts.
"""

import filecmp
import itertools
import shutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from pipeline.store.atomic import link, remove, replacing
from pipeline.store.hashing import hash_file

PARKED = "own-files"
IGNORED_NAMES = (".snakemake_timestamp", "__pycache__")


def _backup_path(path: Path, content: Path) -> Path:
    """The first of NAME.edited, NAME.edited.2 and so on that is free or already equals the file `content`."""
    suffixes = itertools.chain([""], (f".{number}" for number in itertools.count(2)))
    names = (path.with_name(f"{path.name}.edited{suffix}") for suffix in suffixes)
    return next(name for name in names if not name.exists() or filecmp.cmp(name, content, shallow=False))


def _is_linked_to_store(path: Path) -> bool:
    """Such a file is unedited, and need not be hashed: it is read-only, and replacing it would break the link."""
    status = path.stat()
    return status.st_nlink > 1 and not status.st_mode & 0o222


def back_up_edits(paths: Iterable[Path], known_digests: Collection[str]) -> None:
    """Copies each of the files whose hash is not among those that snakelm wrote."""
    for path in sorted(paths):
        if not path.is_file() or _is_linked_to_store(path) or hash_file(path) in known_digests:
            continue
        backup = _backup_path(path, path)
        if not backup.exists():
            with replacing(backup) as scratch:
                shutil.copyfile(path, scratch)
            print(f"[publish] {path} was edited. Your version is kept as {backup.name}.")


def _leaves(folder: Path) -> Iterator[Path]:
    """The files, symbolic links and empty folders below `folder`."""
    for child in sorted(folder.glob("*")):
        if child.name in IGNORED_NAMES:
            continue
        if child.is_dir() and not child.is_symlink() and any(child.iterdir()):
            yield from _leaves(child)
        else:
            yield child


def _free_path(source: Path, target: Path) -> Path:
    """`target`, or a backup's name if a file that differs from `source` is already there."""
    if source.is_file() and target.is_file() and not filecmp.cmp(source, target, shallow=False):
        return _backup_path(target, source)
    return target


def park_added_files(store: Path, folders: Iterable[Path], published_files: Collection[Path]) -> None:
    """Links everything in the folders that snakelm did not publish into the store, until `restore_added_files`."""
    for folder in folders:
        for path in _leaves(folder):
            if path in published_files:
                continue
            parked = _free_path(path, store / PARKED / path.relative_to(store.parent))
            remove(parked)
            parked.parent.mkdir(parents=True, exist_ok=True)
            if path.is_symlink():
                shutil.copyfile(path, parked, follow_symlinks=False)
            elif path.is_dir():
                parked.mkdir()
            else:
                link(path, parked)


def restore_added_files(store: Path, folder: Path) -> None:
    parked_folder = store / PARKED / folder.relative_to(store.parent)
    for parked in list(_leaves(parked_folder)):
        path = _free_path(parked, folder / parked.relative_to(parked_folder))
        path.parent.mkdir(parents=True, exist_ok=True)
        parked.replace(path)
    remove(parked_folder)
