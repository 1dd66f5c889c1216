"""Publishes stored results: copies or links their files to the paths under `results/` that users see.

Each publication leaves a record in `.store/published/`, which lists its files and the entries that they came from.
"""

import shutil
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from filelock import FileLock

from pipeline.errors import UserError
from pipeline.store.atomic import (
    link,
    read_json,
    read_json_or_empty,
    remove,
    replacing,
    write_json,
    write_readable_json,
)
from pipeline.store.entries import Entry, damaged_file_error
from pipeline.store.hashing import hash_file, hash_value
from pipeline.store.manifests import FORMAT_VERSION, add_counts, counts_by_source
from pipeline.store.user_files import back_up_edits, park_added_files

# Small files are copied. Snakemake refuses to replace a read-only output, and editors change files in place.
LINK_FROM_BYTES = 16 * 2**20
FOLDER_CONFIG = "config.json"


@dataclass(frozen=True)
class Part:
    """The files that one entry of the store contributes to a publication."""

    entry: str
    """`<stage>/<key>`."""
    names: dict[str, str] | None = None
    """Maps each output to publish to its published name. None publishes all outputs under their own names."""
    source: str | None = None
    """The data source under which the manifest lists this entry's counts."""
    model_keys: dict[str, Any] = field(default_factory=dict)
    """Unkeyed model settings, which are written into the `config.json` of each published model folder."""

    @property
    def key(self) -> str:
        return self.entry.partition("/")[2]


def record_name(folder: str, manifest: str) -> str:
    return (Path(folder) / manifest).as_posix().replace("/", "-").removesuffix(".json").lstrip(".")


@dataclass(frozen=True)
class Publication:
    """What one folder under `results/` should hold."""

    folder: str
    """Relative to `results/`."""
    parts: list[Part]
    manifest: str = "manifest.json"
    notes: dict[str, Any] = field(default_factory=dict)
    """Further fields for the manifest."""
    configfiles: list[str] = field(default_factory=list)
    marks: list[str] = field(default_factory=list)
    """Labels that make it differ from an earlier publication of the same entries."""
    expects: dict[str, list[str]] = field(default_factory=dict)
    """The `identity` that other publications must have, by name or glob. Publishing this one removes any that don't."""

    @classmethod
    def from_values(cls, values: dict[str, Any]) -> "Publication":
        known = {name: value for name, value in values.items() if name in cls.__dataclass_fields__}
        known["parts"] = [Part(**part) for part in values["parts"]]
        return cls(**known)

    @property
    def name(self) -> str:
        return record_name(self.folder, self.manifest)

    @property
    def entries(self) -> list[str]:
        return [part.entry for part in self.parts]

    @property
    def identity(self) -> list[str]:
        return self.entries + self.marks

    def stamp(self, store: Path) -> str:
        """A hash that changes whenever publishing again would give different files."""
        entries = [Entry(store / part.entry) for part in self.parts]
        states = [(read_json_or_empty(entry.manifest_file).get("outputs"), entry.out.exists()) for entry in entries]
        return hash_value([[asdict(part) for part in self.parts], self.notes, self.marks, self.configfiles, states])

    def withdraws(self, records: dict[str, dict[str, Any]]) -> list[str]:
        """The names of the publications that would be stale beside this one."""
        patterns = [pattern for pattern in self.expects if "*" in pattern]
        checked = [name for name in records if name in self.expects or any(fnmatchcase(name, p) for p in patterns)]
        return [
            name
            for name in checked
            if records[name].get("identity", records[name]["entries"]) != self.expects.get(name)
        ]

    def is_current(self, store: Path, records: dict[str, dict[str, Any]]) -> bool:
        record = records.get(self.name, {})
        return (
            record.get("stamp") == self.stamp(store)
            and all((store.parent / name).exists() for name in record["files"])
            and not self.withdraws(records)
        )


def _record_file(store: Path, name: str) -> Path:
    return store / "published" / f"{name}.json"


def published(store: Path) -> dict[str, dict[str, Any]]:
    """The record of each publication, by name."""
    records = {path.stem: read_json_or_empty(path) for path in sorted(store.glob("published/*.json"))}
    return {name: record for name, record in records.items() if record}


def _joint_manifest(publication: Publication, manifests: list[dict[str, Any]]) -> dict[str, Any]:
    """One manifest for the jobs of a sharded step, with their counts summed, in all and by source."""
    shared = ("code", "versions")
    joint: dict[str, Any] = {"format_version": FORMAT_VERSION, "stage": manifests[-1]["stage"]}
    joint |= {key: manifests[-1][key] for key in ("dtype", "vocab_size") if key in manifests[-1]}
    joint["counts"] = add_counts(manifest.get("counts", {}) for manifest in manifests)
    joint["sources"] = counts_by_source(zip((part.source for part in publication.parts), manifests, strict=True))
    for key in ("settings", "files", "inputs"):
        joint[key] = {part.entry: manifest[key] for part, manifest in zip(publication.parts, manifests, strict=True)}
    joint["jobs"] = [
        {key: value for key, value in manifest.items() if key not in joint and key not in shared}
        | {"stage": manifest["stage"]}
        for manifest in manifests
    ]
    return joint | {key: add_counts(manifest[key] for manifest in manifests) for key in shared}


def _folder_config(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """Joins the shards' descriptions, for a token format that describes its files in a `config.json`."""
    sizes = add_counts(
        {key: value for key, value in part.items() if key.endswith(("_tokens", "_bytes"))} for part in parts
    )
    return {"format_version": FORMAT_VERSION} | parts[0] | sizes


def _copy_or_link(source: Path, target: Path) -> None:
    if target.exists() and target.samefile(source):
        return
    with replacing(target) as scratch:
        if source.stat().st_size >= LINK_FROM_BYTES and source.suffix not in (".html", ".json"):
            link(source, scratch)
        else:
            shutil.copyfile(source, scratch)


def _remove_files(results: Path, names: set[str]) -> None:
    for name in names:
        remove(results / name)
    for folder in sorted({parent for name in names for parent in Path(name).parents[:-1]}, reverse=True):
        path = results / folder
        if path.is_dir() and all(child.name == ".snakemake_timestamp" for child in path.iterdir()):
            remove(path)


@dataclass(frozen=True)
class _StoredFile:
    source: Path
    digest: str
    model_keys: dict[str, Any]

    def check(self) -> None:
        if not self.source.exists() or hash_file(self.source) != self.digest:
            raise damaged_file_error(self.source)

    def publish(self, target: Path) -> str:
        """Returns the hash of the published file. It is another only for a `config.json` that takes `model_keys`."""
        config = read_json(self.source) if self.model_keys and self.source.name == FOLDER_CONFIG else {}
        if "snakelm" in config:
            model = config["snakelm"]["model"]
            for key, value in self.model_keys.items():
                model[key] = model.get(key, {}) | value if isinstance(value, dict) else value
            write_json(target, config)
            return hash_file(target)
        _copy_or_link(self.source, target)
        return self.digest


def _back_up_edits(store: Path, record: dict[str, Any], manifest: Path, new_files: dict[Path, str]) -> None:
    """Backs up the user's edits to the files that `record` lists, and to the paths that `new_files` will replace."""
    manifests = [manifest, *(Entry(store / name).manifest_file for name in record.get("entries", []))]
    known_digests = {*record.get("digests", []), *new_files.values()}
    for path in manifests:
        known_digests.update(read_json_or_empty(path).get("outputs", {}).values())
    paths = {*new_files, *(store.parent / name for name in record.get("files", []))}
    back_up_edits(paths - {manifest}, known_digests)


def _withdraw(store: Path, name: str, record: dict[str, Any]) -> None:
    manifest = store.parent / record["manifest"]
    _back_up_edits(store, record, manifest, {})
    print(f"[publish] removed {manifest.parent}, which was built with other settings. It stays in the store.")
    _remove_files(store.parent, set(record["files"]))
    remove(_record_file(store, name))


class Publisher:
    """Writes one publication's files under `results/`."""

    def __init__(self, publication: Publication, store: Path) -> None:
        self._publication = publication
        self._store = store
        self._folder = store.parent / publication.folder
        self._manifest_file = self._folder / publication.manifest
        self._record_file = _record_file(store, publication.name)
        self._manifests: list[dict[str, Any]] = []
        self._files: dict[str, _StoredFile] = {}
        """By their names in the published folder."""
        self._pruned: dict[str, str] = {}
        """The names and hashes of the files that `snakelm prune` has deleted."""
        for part in publication.parts:
            entry = Entry(store / part.entry)
            manifest = entry.manifest()
            self._manifests.append(manifest)
            for name, digest in manifest["outputs"].items():
                target = name if part.names is None else part.names.get(name)
                if target and entry.freed:
                    self._pruned[target] = digest
                elif target:
                    self._files[target] = _StoredFile(entry.out / name, digest, part.model_keys)

    def protect_user_files(self, folders: Iterable[Path]) -> None:
        """Saves the user's edits, and the files that they added to `folders`, before Snakemake deletes the outputs."""
        self._back_up_edits()
        ours = {self._folder / name for name in self._files}
        ours |= {self._store.parent / name for record in published(self._store).values() for name in record["files"]}
        park_added_files(self._store, folders, ours)

    def publish(self) -> None:
        for file in self._files.values():
            file.check()
        with FileLock(self._store / "publishing.lock"):
            if self._manifest_file.exists():  # Otherwise Snakemake has deleted the outputs, after `protect_user_files`.
                self._back_up_edits()
            self._write()
            records = published(self._store) if self._publication.expects else {}
            for name in self._publication.withdraws(records):
                _withdraw(self._store, name, records[name])

    def publish_file(self, path: Path) -> None:
        """Publishes one file again. Snakemake deletes it when it is a target or the input of a user's rule."""
        name = path.relative_to(self._folder).as_posix()
        if name in self._pruned:
            raise UserError(f"{path}: was pruned")
        if name not in self._files:
            raise UserError(f"{path}: is not among this result's files: {', '.join(list(self._files)[:12])}")
        self._files[name].check()
        self._files[name].publish(path)

    def _back_up_edits(self) -> None:
        new_files = {self._folder / name: file.digest for name, file in self._files.items()}
        _back_up_edits(self._store, read_json_or_empty(self._record_file), self._manifest_file, new_files)

    def _write(self) -> None:
        publication = self._publication
        shard_configs = [manifest["folder_config"] for manifest in self._manifests if "folder_config" in manifest]
        names = [*self._files, publication.manifest, *([FOLDER_CONFIG] if shard_configs else [])]
        new_files = {(Path(publication.folder) / name).as_posix() for name in names}
        old_files = set(read_json_or_empty(self._record_file).get("files", []))
        record = {
            "entries": publication.entries,
            "identity": publication.identity,
            "configfiles": publication.configfiles,
            "manifest": (Path(publication.folder) / publication.manifest).as_posix(),
            "publication": asdict(publication) | {"expects": {}},
        }
        # Until the end the record lists the old files and the new, so that a kill leaves no file unaccounted for.
        write_json(self._record_file, record | {"files": sorted(new_files | old_files)})
        _remove_files(self._store.parent, old_files - new_files)

        outputs = {name: file.publish(self._folder / name) for name, file in self._files.items()}
        if shard_configs:
            write_json(self._folder / FOLDER_CONFIG, _folder_config(shard_configs))
            outputs[FOLDER_CONFIG] = hash_file(self._folder / FOLDER_CONFIG)
        manifest = self._manifests[0] if len(self._manifests) == 1 else _joint_manifest(publication, self._manifests)
        manifest |= {"outputs": outputs, **({"freed": self._pruned} if self._pruned else {}), **publication.notes}
        write_readable_json(self._manifest_file, manifest)

        record |= {"files": sorted(new_files), "digests": list(outputs.values())}
        record |= {"manifest_sha256": hash_file(self._manifest_file), "stamp": publication.stamp(self._store)}
        write_json(self._record_file, record)


def publish(publication: Publication, store: Path) -> None:
    Publisher(publication, store).publish()
