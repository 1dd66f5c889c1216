"""`snakelm verify`: checks every stored and published file against the checksum in its manifest."""

from dataclasses import dataclass, field
from pathlib import Path

from pipeline.errors import UserError
from pipeline.store.atomic import read_json_or_empty, remove, write_json
from pipeline.store.entries import all_entries
from pipeline.store.hashing import hash_file
from pipeline.store.manifests import check_version
from pipeline.store.publishing import published


@dataclass
class Verification:
    checked: int = 0
    problems: list[str] = field(default_factory=list)
    _hashes: dict[tuple[int, int], str] = field(default_factory=dict)

    def file(self, path: Path, digest: str) -> bool:
        self.checked += 1
        if not path.is_file():
            self.problems.append(f"{path}: is missing")
            return False
        status = path.stat()
        inode = (status.st_dev, status.st_ino)  # Hard links are read once.
        if inode not in self._hashes:
            self._hashes[inode] = hash_file(path)
        if not self._hashes[inode].startswith(digest):
            self.problems.append(f"{path}: differs from its recorded checksum")
            return False
        return True

    def folder(self, manifest_file: Path, folder: Path) -> bool:
        manifest = read_json_or_empty(manifest_file)
        if "outputs" not in manifest or not isinstance(manifest.get("format_version"), int):
            self.problems.append(f"{manifest_file}: is damaged")
            return False
        check_version(manifest, manifest_file)
        return all([self.file(folder / name, digest) for name, digest in manifest["outputs"].items()])  # noqa: C419


def verify(results: Path, *, repair: bool = False) -> Verification:
    """With `repair`, discards what is damaged, so that the next run rebuilds it or publishes it again."""
    store = results / ".store"
    found = Verification()
    for entry in all_entries(store):
        finished = entry.manifest_file.exists() and not entry.freed
        if finished and not found.folder(entry.manifest_file, entry.out) and repair:
            entry.discard()
        for checkpoint in filter(None, [*entry.checkpoints, entry.kept_state]):
            if not found.file(checkpoint, checkpoint.stem.rpartition("-")[2]) and repair:
                remove(checkpoint)

    records = {results / record["manifest"]: (name, record) for name, record in published(store).items()}
    # A copy of the results without their store still has its manifests.
    visible = [path for pattern in ("*manifest.json", "[!.]*/**/*manifest.json") for path in results.glob(pattern)]
    for manifest_file in sorted({*records, *visible}):
        name, record = records.get(manifest_file, ("", {}))
        intact = found.folder(manifest_file, manifest_file.parent)
        if intact and record:
            intact = found.file(manifest_file, record.get("manifest_sha256", "unfinished"))
        if not intact and repair and record:
            write_json(store / "published" / f"{name}.json", record | {"stamp": None})
    if not found.checked and not found.problems:
        raise UserError(f"{results}: holds no results of snakelm")
    return found
