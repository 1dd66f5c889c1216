"""Puts entries of the store at the paths under `results/` that users see."""

import shutil
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from filelock import FileLock

from pipeline.errors import UserError
from pipeline.store.atomic import link, read_json, read_note, remove, replacing, write_json, write_readable_json
from pipeline.store.edits import keep_edits
from pipeline.store.entries import Entry
from pipeline.store.hashing import hash_file, hash_value
from pipeline.store.manifests import FORMAT_VERSION, add_counts, counts_by_source

# Small files are copied. Snakemake refuses to replace a read-only output, and editors change files in place.
LINK_FROM_BYTES = 16 * 2**20
FOLDER_CONFIG = "config.json"


@dataclass(frozen=True)
class Part:
    """One entry's share of a publication."""

    entry: str
    """`<stage>/<key>`."""
    names: dict[str, str] | None = None
    """Its outputs to publish, and their names there. None means all, as they are."""
    source: str | None = None
    """The source that its counts belong to."""
    model_keys: dict[str, Any] = field(default_factory=dict)
    """Unkeyed settings, which its model folders are published with."""

    @property
    def key(self) -> str:
        return self.entry.partition("/")[2]


def record_name(folder: str, manifest: str) -> str:
    return (Path(folder) / manifest).as_posix().replace("/", "-").removesuffix(".json").lstrip(".")


@dataclass(frozen=True)
class Publication:
    folder: str
    """Relative to `results/`."""
    parts: list[Part]
    manifest: str = "manifest.json"
    notes: dict[str, Any] = field(default_factory=dict)
    """Further fields for the manifest."""
    configfiles: list[str] = field(default_factory=list)
    marks: list[str] = field(default_factory=list)
    """What else than its entries tells it from an earlier publication of its name."""
    expects: dict[str, list[str]] = field(default_factory=dict)
    """The `identity` of other publications, by name or pattern. Publishing withdraws those that have another."""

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
        """Changes whenever publishing would give other files."""
        entries = [Entry(store / part.entry) for part in self.parts]
        states = [(read_note(entry.manifest_file).get("outputs"), entry.out.exists()) for entry in entries]
        return hash_value([[asdict(part) for part in self.parts], self.notes, self.marks, self.configfiles, states])

    def withdraws(self, records: dict[str, dict[str, Any]]) -> list[str]:
        patterns = [pattern for pattern in self.expects if "*" in pattern]
        policed = [name for name in records if name in self.expects or any(fnmatchcase(name, p) for p in patterns)]
        return [
            name
            for name in policed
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
    records = {path.stem: read_note(path) for path in sorted(store.glob("published/*.json"))}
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
    """For a format that describes its files in a `config.json`. The counts of its shards are summed."""
    sizes = add_counts(
        {key: value for key, value in part.items() if key.endswith(("_tokens", "_bytes"))} for part in parts
    )
    return {"format_version": FORMAT_VERSION} | parts[0] | sizes


def _place(source: Path, target: Path) -> None:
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
class _File:
    source: Path
    digest: str
    model_keys: dict[str, Any]

    def check(self) -> None:
        if not self.source.exists() or hash_file(self.source) != self.digest:
            raise UserError(
                f"{self.source}: is damaged or missing. Run `snakelm verify --repair`, then repeat the command."
            )

    def place(self, target: Path) -> str:
        """Returns the digest of what is then there."""
        config = read_json(self.source) if self.model_keys and self.source.name == FOLDER_CONFIG else {}
        if "snakelm" in config:
            model = config["snakelm"]["model"]
            for key, value in self.model_keys.items():
                model[key] = model.get(key, {}) | value if isinstance(value, dict) else value
            write_json(target, config)
            return hash_file(target)
        _place(self.source, target)
        return self.digest


def _files(publication: Publication, store: Path) -> tuple[dict[str, _File], dict[str, str]]:
    """By their names in its folder; and the digests of those that were pruned."""
    files = {}
    freed = {}
    for part in publication.parts:
        entry = Entry(store / part.entry)
        for name, digest in entry.outputs().items():
            target = name if part.names is None else part.names.get(name)
            if target and entry.freed:
                freed[target] = digest
            elif target:
                files[target] = _File(entry.out / name, digest, part.model_keys)
    return files, freed


def protect_edits(publication: Publication, store: Path) -> list[Path]:
    """Of the files that publishing it would replace or remove. Returns the paths of all those files."""
    record = read_note(_record_file(store, publication.name))
    folder = store.parent / publication.folder
    paths = [store.parent / name for name in record.get("files", [])]
    paths += [folder / name for name in _files(publication, store)[0]]
    _keep_edits(store, paths, folder / publication.manifest, record, publication.entries)
    return paths


def _keep_edits(store: Path, paths: list[Path], manifest: Path, record: dict[str, Any], coming: list[str]) -> None:
    """`record` is that of what is published now, and `coming` are the entries that take its place."""
    entries = [*record.get("entries", []), *coming]
    outputs = (read_note(Entry(store / name).manifest_file).get("outputs", {}) for name in entries)
    keep_edits(paths, manifest, {*record.get("digests", []), *(digest for own in outputs for digest in own.values())})


def _withdraw(store: Path, name: str, record: dict[str, Any]) -> None:
    manifest = store.parent / record["manifest"]
    _keep_edits(store, [store.parent / file for file in record["files"]], manifest, record, [])
    print(f"[publish] removed {manifest.parent}, which other settings made. It stays in the store.")
    _remove_files(store.parent, set(record["files"]))
    remove(_record_file(store, name))


def _write(publication: Publication, store: Path, files: dict[str, _File], freed: dict[str, str]) -> None:
    folder = store.parent / publication.folder
    manifests = [Entry(store / part.entry).manifest() for part in publication.parts]
    described = [manifest["folder_config"] for manifest in manifests if "folder_config" in manifest]
    names = [*files, publication.manifest, *([FOLDER_CONFIG] if described else [])]
    listed = {(Path(publication.folder) / name).as_posix() for name in names}
    record_file = _record_file(store, publication.name)
    earlier = set(read_note(record_file).get("files", []))
    record = {
        "entries": publication.entries,
        "identity": publication.identity,
        "configfiles": publication.configfiles,
        "manifest": (Path(publication.folder) / publication.manifest).as_posix(),
        "publication": asdict(publication) | {"expects": {}},
    }
    # Until the stamp is written the record lists the files of both results, so a kill here leaves no stray.
    write_json(record_file, record | {"files": sorted(listed | earlier)})
    _remove_files(store.parent, earlier - listed)
    outputs = {name: file.place(folder / name) for name, file in files.items()}
    if described:
        write_json(folder / FOLDER_CONFIG, _folder_config(described))
        outputs[FOLDER_CONFIG] = hash_file(folder / FOLDER_CONFIG)
    manifest = manifests[0] if len(manifests) == 1 else _joint_manifest(publication, manifests)
    manifest |= {"outputs": outputs, **({"freed": freed} if freed else {}), **publication.notes}
    write_readable_json(folder / publication.manifest, manifest)
    seal = {"manifest_sha256": hash_file(folder / publication.manifest), "stamp": publication.stamp(store)}
    write_json(record_file, record | {"files": sorted(listed), "digests": list(outputs.values())} | seal)


def publish(publication: Publication, store: Path) -> None:
    files, freed = _files(publication, store)
    for file in files.values():
        file.check()
    with FileLock(store / "publishing.lock"):
        # Snakemake deletes the manifest with the other outputs, and its job before has then protected the edits.
        if (store.parent / publication.folder / publication.manifest).exists():
            protect_edits(publication, store)
        _write(publication, store, files, freed)
        records = published(store) if publication.expects else {}
        for name in publication.withdraws(records):
            _withdraw(store, name, records[name])


def publish_file(publication: Publication, store: Path, path: Path) -> None:
    """One file again, for a rule that reads it: Snakemake has removed it, as it does any output."""
    name = path.relative_to(store.parent / publication.folder).as_posix()
    files, freed = _files(publication, store)
    if name not in files:
        why = "was pruned" if name in freed else f"is not among this result's files: {', '.join(list(files)[:12])}"
        raise UserError(f"{path}: {why}")
    files[name].check()
    files[name].place(path)
