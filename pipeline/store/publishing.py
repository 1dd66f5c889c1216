"""Links entries of the store to the paths under `results/` that users see."""

import shutil
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pipeline.errors import UserError
from pipeline.store.atomic import link, read_json, read_note, remove, replacing, write_json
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

    @property
    def key(self) -> str:
        return self.entry.partition("/")[2]


@dataclass(frozen=True)
class Publication:
    folder: str
    """Relative to `results/`."""
    parts: list[Part]
    manifest: str = "manifest.json"
    notes: dict[str, Any] = field(default_factory=dict)
    """Further fields for the manifest."""
    withdraws: list[str] = field(default_factory=list)
    """Publications of an earlier config that this config no longer has."""
    configfiles: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return (Path(self.folder) / self.manifest).as_posix().replace("/", "-").removesuffix(".json").lstrip(".")

    def record_file(self, store: Path) -> Path:
        return store / "published" / f"{self.name}.json"

    def stamp(self, store: Path) -> str:
        """Changes whenever publishing would give other files."""
        entries = [Entry(store / part.entry) for part in self.parts]
        states = [(read_note(entry.manifest_file).get("outputs"), entry.out.exists()) for entry in entries]
        return hash_value([[asdict(part) for part in self.parts], self.notes, states])

    def is_current(self, store: Path) -> bool:
        record = read_note(self.record_file(store))
        return (
            record.get("stamp") == self.stamp(store)
            and record["configfiles"] == self.configfiles
            and all((store.parent / name).exists() for name in record["files"])
            and not any((store / "published" / f"{name}.json").exists() for name in self.withdraws)
        )

    def write(self, path: Path) -> None:
        write_json(path, asdict(self))

    @classmethod
    def read(cls, path: Path) -> "Publication":
        return cls.from_values(read_json(path))

    @classmethod
    def from_values(cls, values: dict[str, Any]) -> "Publication":
        return replace(cls(**values), parts=[Part(**part) for part in values["parts"]])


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


def publish(publication: Publication, store: Path) -> None:
    results, record_file = store.parent, publication.record_file(store)
    folder = results / publication.folder
    entries = [Entry(store / part.entry) for part in publication.parts]
    manifests = [entry.manifest() for entry in entries]
    outputs, sources, freed = {}, {}, {}
    for part, entry, manifest in zip(publication.parts, entries, manifests, strict=True):
        for name, digest in manifest["outputs"].items():
            target = name if part.names is None else part.names.get(name)
            if target and entry.freed:
                freed[target] = digest
            elif target:
                outputs[target], sources[target] = digest, entry.out / name
    for target, source in sources.items():
        if not source.exists() or hash_file(source) != outputs[target]:
            raise UserError(f"{source}: is damaged or missing. Run `snakelm verify --repair`, then repeat the command.")

    # Until the stamp is written the record lists the files of both results, so a kill here leaves no stray.
    described = [manifest["folder_config"] for manifest in manifests if "folder_config" in manifest]
    names = [*outputs, publication.manifest, *([FOLDER_CONFIG] if described else [])]
    files = {(Path(publication.folder) / name).as_posix() for name in names}
    earlier = set(read_note(record_file).get("files", []))
    record: dict[str, Any] = {
        "entries": [part.entry for part in publication.parts],
        "configfiles": publication.configfiles,
    }
    record |= {
        "manifest": (Path(publication.folder) / publication.manifest).as_posix(),
        "publication": asdict(publication),
    }
    write_json(record_file, record | {"files": sorted(files | earlier)})
    _remove_files(results, earlier - files)
    for target, source in sources.items():
        _place(source, folder / target)
    if described:
        write_json(folder / FOLDER_CONFIG, _folder_config(described))
        outputs[FOLDER_CONFIG] = hash_file(folder / FOLDER_CONFIG)
    manifest = manifests[0] if len(manifests) == 1 else _joint_manifest(publication, manifests)
    manifest |= {"outputs": outputs, **({"freed": freed} if freed else {}), **publication.notes}
    write_json(folder / publication.manifest, manifest)
    seal = {"manifest_sha256": hash_file(folder / publication.manifest), "stamp": publication.stamp(store)}
    write_json(record_file, record | {"files": sorted(files)} | seal)

    for name, other in published(store).items():
        if name in publication.withdraws:
            print(f"[publish] this config has no {Path(other['manifest']).parent}; its old result stays in the store")
            _remove_files(results, set(other["files"]))
            remove(store / "published" / f"{name}.json")
