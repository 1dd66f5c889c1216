"""Keeps what a user put into a published folder. Snakemake empties a folder before the job that writes it."""

import filecmp
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from pipeline.store.atomic import link, remove
from pipeline.store.edits import edited_name
from pipeline.store.publishing import published

NOT_THE_USERS = (".snakemake_timestamp", "__pycache__")


def _leaves(folder: Path) -> Iterator[Path]:
    """Files, links and empty folders."""
    for child in sorted(folder.glob("*")):
        if child.name in NOT_THE_USERS:
            continue
        if child.is_dir() and not child.is_symlink() and any(child.iterdir()):
            yield from _leaves(child)
        else:
            yield child


def _spare_place(source: Path, target: Path) -> Path:
    """`target`, unless another file is there."""
    if source.is_file() and target.is_file() and not filecmp.cmp(source, target, shallow=False):
        return edited_name(target, source)
    return target


def set_aside(store: Path, folders: Iterable[Path], ours: Iterable[Path]) -> None:
    """Links all but `ours` and the published files into the store, where they stay until `put_back`."""
    skipped = {*ours, *(store.parent / name for record in published(store).values() for name in record["files"])}
    for path in (leaf for folder in folders for leaf in _leaves(folder) if leaf not in skipped):
        kept = _spare_place(path, store / "own-files" / path.relative_to(store.parent))
        remove(kept)
        kept.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink():
            shutil.copyfile(path, kept, follow_symlinks=False)
        elif path.is_dir():
            kept.mkdir()
        else:
            link(path, kept)


def put_back(store: Path, folder: Path) -> None:
    aside = store / "own-files"
    for kept in list(_leaves(aside / folder.relative_to(store.parent))):
        path = _spare_place(kept, store.parent / kept.relative_to(aside))
        path.parent.mkdir(parents=True, exist_ok=True)
        kept.replace(path)
    remove(aside / folder.relative_to(store.parent))
