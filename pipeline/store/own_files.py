"""Keeps what a user put into a published folder. Snakemake empties a folder before the job that writes it."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from pipeline.store.atomic import link, read_note, remove
from pipeline.store.hashing import hash_file
from pipeline.store.publishing import published

NOT_THE_USERS = (".snakemake_timestamp", "__pycache__")
EDITABLE = (".md", ".json", ".jinja", ".py")


def _published_digests(store: Path) -> dict[Path, str | None]:
    digests: dict[Path, str | None] = {}
    for record in published(store).values():
        manifest = store.parent / record["manifest"]
        digests |= dict.fromkeys(store.parent / name for name in record["files"])
        digests |= {manifest.parent / name: digest for name, digest in read_note(manifest).get("outputs", {}).items()}
    return digests


def _leaves(folder: Path) -> Iterator[Path]:
    """Files, links and empty folders."""
    for child in sorted(folder.glob("*")):
        if child.name in NOT_THE_USERS:
            continue
        if child.is_dir() and not child.is_symlink() and any(child.iterdir()):
            yield from _leaves(child)
        else:
            yield child


def set_aside(store: Path, folders: Iterable[Path]) -> None:
    """Links them into the store, where they stay until `put_back`. An edited file of ours becomes NAME.edited."""
    ours = _published_digests(store)
    for path in (leaf for folder in folders for leaf in _leaves(folder)):
        kept = store / "own-files" / path.relative_to(store.parent)
        if path in ours:
            if path.suffix not in EDITABLE or ours[path] in (None, hash_file(path)):
                continue
            kept = kept.with_name(f"{kept.name}.edited")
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
        path = store.parent / kept.relative_to(aside)
        if path.is_file() and not path.samefile(kept):  # The new result has a file of that name.
            path = path.with_name(f"{path.name}.edited")
        path.parent.mkdir(parents=True, exist_ok=True)
        kept.replace(path)
    remove(aside / folder.relative_to(store.parent))
