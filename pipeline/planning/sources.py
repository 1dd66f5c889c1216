"""Plans the jobs that read sources: `ingest` for local files, `download` for URLs and the Hub."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pipeline.config.data import Source
from pipeline.config.file_types import COMPRESSIONS, format_of, unsupported
from pipeline.errors import UserError
from pipeline.planning.files import list_files, visible_files
from pipeline.planning.graph import Graph
from pipeline.store.hashing import hash_value
from pipeline.store.jobs import Job

Role = Literal["text", "validation", "chats", "preferences", "benchmark", "task"]


@dataclass(frozen=True)
class Ingested:
    label: str
    weight: float
    jobs: list[Job]
    shards: list[int]
    """Into how many shards later stages cut each job's documents."""


def _text_bytes(path: Path) -> int:
    """A guess: compressed text and Parquet unpack to about three times their size."""
    return path.stat().st_size * (3 if path.suffix.lower() in (*COMPRESSIONS, ".parquet") else 1)


def _groups(files: dict[str, Path], limit: float) -> list[dict[str, Path]]:
    groups: list[dict[str, Path]] = [{}]
    size = 0
    for name, path in files.items():
        if groups[-1] and size + _text_bytes(path) > limit:
            groups.append({})
            size = 0
        groups[-1][name] = path
        size += _text_bytes(path)
    return groups


def _plan_source(graph: Graph, source: Source, key: str, role: Role, label: str, shard_bytes: float) -> Ingested:
    # The path is left out: the same bytes in another folder are the same data.
    settings: dict[str, Any] = {
        "role": role,
        "source": source.dump(without={"path", "hub", "exclude", "weight", "streaming"}),
    }
    options = {"path": source.path, "hub": source.hub, "streaming": source.streaming, "label": label}
    caps = [4.0 * (source.max_tokens or math.inf), 2000.0 * (source.max_documents or math.inf)]
    groups: list[dict[str, Path]] = [{}]
    stage, sizes, skipped = "ingest", [0.0], {}
    if source.url:
        if not (source.format or format_of(source.label)):
            raise UserError(f"{key}: {unsupported(source.label)}")
        stage, sizes = "download", [min(caps) if min(caps) < math.inf else 0.0]
        settings["url"] = {"name": source.label, "id": hash_value(source.url)}
    elif source.hub and (folder := Path(os.path.expanduser(source.hub))).is_dir():
        groups = [visible_files(folder)]
        stage, sizes = "download", [sum(map(_text_bytes, groups[0].values()))]
        settings["hub"] = "local"
    elif source.hub:
        stage, sizes = "download", [min(caps) if min(caps) < math.inf else 4 * shard_bytes]
        settings["hub"] = source.hub
    elif source.path:
        listing = list_files(source, key)
        if listing.skipped:
            graph.notices.append(
                f"{key}: {source.path}: reads {len(listing.files)}, skips {listing.describe_skipped()}"
            )
            skipped = {"skipped": dict(listing.skipped)}
        if source.sha256 and [graph.hashes.hash(path) for path in listing.files.values()] != [source.sha256.lower()]:
            raise UserError(f"{key}: {source.path} is not one file with the sha256 that the config gives")
        # A cap counts across files, so one job must read them all.
        groups = _groups(listing.files, shard_bytes if min(caps) == math.inf and role == "text" else math.inf)
        sizes = [sum(map(_text_bytes, group.values())) for group in groups]
    settings["alone"] = len(groups) == 1
    jobs = [
        graph.add(
            stage,
            _slot(f"{stage} {label}", index),
            settings,
            files=group,
            options=options | (skipped if index == 0 else {}),
        )
        for index, group in enumerate(groups)
    ]
    return Ingested(label, source.weight, jobs, [max(1, math.ceil(min(size, *caps) / shard_bytes)) for size in sizes])


def _slot(name: str, index: int) -> str:
    return f"{name} ({index + 1})" if index else name


def plan_sources(graph: Graph, sources: tuple[Source, ...], key: str, role: Role, shard_mb: float) -> list[Ingested]:
    planned: list[Ingested] = []
    for index, source in enumerate(sources):
        label = f"{key.removeprefix('data.')}: {source.label}"
        label = _slot(label, index) if any(other.label == label for other in planned) else label
        planned.append(_plan_source(graph, source, key, role, label, shard_mb * 1e6))
    return planned
