"""Plans the jobs that read sources: `ingest` for local files, `download` for URLs and the Hub."""

import glob
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.config.data import OverlapSettings, Source
from pipeline.config.data_roles import DATA_ROLES, TEXT, DataRole
from pipeline.config.file_types import COMPRESSIONS, format_in, unsupported
from pipeline.config.jobs import HubJobSettings, HubShareSettings, SourceJobSettings
from pipeline.config.urls import url_variable, without_secrets
from pipeline.data.sources.listing import list_files, visible_files
from pipeline.engine.planning.variant import Variant
from pipeline.errors import UserError
from pipeline.store.hashing import hash_value
from pipeline.store.jobs import Job, Ref
from pipeline.store.publishing import Part

SOURCE_STAGES = ("ingest", "download")
HUB_JOBS = 4
"""The jobs that fetch a Hub data set. Planning has no network and cannot count its files, so some may get none."""


@dataclass(frozen=True)
class PlannedSource:
    label: str
    weight: float
    jobs: list[Job]
    shard_counts: list[int]
    """For each job, the number of shards into which later stages divide its documents."""


@dataclass(frozen=True)
class TextShard:
    source: PlannedSource
    job: Job
    place: tuple[int, int]
    """The shard's index among those of its job, and their number."""


def numbered(edge: str, jobs: Iterable[Job], part: str = "") -> dict[str, Ref]:
    return {f"{edge}/{index}": job.ref(part) for index, job in enumerate(jobs)}


def source_inputs(edge: str, sources: Iterable[PlannedSource]) -> dict[str, Ref]:
    return numbered(edge, (job for source in sources for job in source.jobs))


def source_parts(sources: Iterable[PlannedSource]) -> list[Part]:
    """Parts that add the sources' counts to a result's manifest, and no files."""
    return [Part(job.entry_name, {}, source.label) for source in sources for job in source.jobs]


def shard_name(stem: str, index: int, count: int, suffix: str) -> str:
    return f"{stem}{suffix}" if count == 1 else f"{stem}-{index:05d}{suffix}"


def required_files(folder: str | Path, key: str, patterns: Iterable[str]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for pattern in patterns:
        found = sorted(Path(os.path.expanduser(folder)).glob(pattern))
        if not found:
            raise UserError(f"{key}: {Path(folder) / pattern.replace('*', '')} does not exist")
        files |= {path.name: path for path in found}
    return files


def token_files(variant: Variant) -> list[Path]:
    """The files of `data.tokens`, with the validation file last."""
    tokens = variant.config.data.tokens
    assert tokens, "the config has either text or token files"
    if tokens.folder:
        if tokens.home.is_file():
            raise UserError(f"data.tokens: {tokens.folder} is one file. Name both, as {{train: a.bin, val: b.bin}}.")
        stem, val_stem, suffix = variant.setup.tokenizer.token_files
        return list(required_files(tokens.folder, "data.tokens", (f"{stem}*{suffix}", val_stem + suffix)).values())
    validation = Path(tokens.val or "").expanduser()
    if not validation.is_file():
        raise UserError(f"data.tokens.val: {tokens.val} is not a file")
    train = []
    for name in map(os.path.expanduser, tokens.train):
        found = [Path(path) for path in ([name] if os.path.exists(name) else sorted(glob.glob(name)))]
        found = [path for path in found if path.is_file() and not path.samefile(validation)]
        if not found:
            raise UserError(f"data.tokens.train: {name} is not a file other than the validation file")
        train += found
    return [*train, validation]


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


def _slot(name: str, index: int) -> str:
    return f"{name} ({index + 1})" if index else name


def _hub_jobs(variant: Variant, source: Source, label: str, *, capped: bool) -> list[Job]:
    """The jobs that list and fetch a Hub data set. A capped source is only listed, and then fetched as it is read."""
    rows = Source(**source.dump(only={"hub", "config", "split", "revision", "streaming"}))
    listing = variant.add("list_hub", HubJobSettings(hub=rows.hub, source=rows), slot=f"list_hub {label}")
    if capped:
        return [listing]
    shares = [
        variant.add(
            "fetch_hub",
            HubShareSettings(hub=rows.hub, source=rows, share=(index, HUB_JOBS)),
            slot=_slot(f"fetch_hub {label}", index),
            inputs={"listing": listing.ref()},
        )
        for index in range(HUB_JOBS)
    ]
    return [listing, *shares]


def _plan_source(variant: Variant, source: Source, role: DataRole, label: str) -> PlannedSource:
    key = role.key
    shard_bytes = variant.config.data.shard_mb * 1e6
    cap = min(4.0 * (source.max_tokens or math.inf), 2000.0 * (source.max_documents or math.inf))
    stage = "download" if source.url or source.hub else "ingest"
    groups: list[dict[str, Path]] = [{}]
    remote_bytes = 0.0
    origin: dict[str, Any] = {}
    inputs: dict[str, Ref] = {}
    include_reasoning = variant.config.data.include_reasoning and role.schema not in ("task", "benchmark")
    skipped: dict[str, int] = {}
    if source.url:
        if not format_in(source, source.label):
            raise UserError(f"{key}: {unsupported(source.label)}")
        remote_bytes = cap if cap < math.inf else 0.0
        origin["url"] = {"name": source.label, "id": hash_value(source.url)}
        if (public := without_secrets(source.url)) != source.url:
            # The download runs on this machine, as a child of this process.
            os.environ[url_variable(origin["url"]["id"])] = source.url
            source = source.model_copy(update={"path": public})
    elif source.hub and (folder := Path(os.path.expanduser(source.hub))).is_dir():
        groups = [visible_files(folder)]
        origin["hub"] = "local"
    elif source.hub:
        remote_bytes = cap if cap < math.inf else 4 * shard_bytes
        origin["hub"] = source.hub
        inputs = numbered("fetched", _hub_jobs(variant, source, label, capped=cap < math.inf))
    elif source.path:
        listing = list_files(source, key, role.schema)
        skipped = dict(listing.skipped.counts)
        if skipped:
            notice = f"{key}: {source.path}: reads {len(listing.files)}, skips {listing.skipped}"
            variant.graph.notices.append(notice)
        hashes = variant.graph.hashes
        if source.sha256 and [hashes.hash(path) for path in listing.files.values()] != [source.sha256.lower()]:
            raise UserError(f"{key}: {source.path} is not one file with the sha256 that the config gives")
        # A cap counts across files, so one job must read them all.
        groups = _groups(listing.files, shard_bytes if cap == math.inf and role is TEXT else math.inf)

    jobs = []
    for index, group in enumerate(groups):
        settings = SourceJobSettings(
            role=role.schema,
            source=source,
            alone=len(groups) == 1,
            include_reasoning=include_reasoning,
            label=label,
            skipped={} if index else skipped,
            **origin,
        )
        jobs.append(variant.add(stage, settings, slot=_slot(f"{stage} {label}", index), inputs=inputs, files=group))
    sizes = [min(cap, remote_bytes + sum(map(_text_bytes, group.values()))) for group in groups]
    return PlannedSource(label, source.weight, jobs, [max(1, math.ceil(size / shard_bytes)) for size in sizes])


def plan_sources(variant: Variant, role: DataRole, sources: tuple[Source, ...] | None = None) -> list[PlannedSource]:
    """Adds the jobs that read a role's sources, or only the given ones of them."""
    chosen = role.sources(variant.config) if sources is None else sources

    def plan() -> list[PlannedSource]:
        planned: list[PlannedSource] = []
        for index, source in enumerate(chosen):
            label = f"{role.key.removeprefix('data.')}: {source.label}"
            if any(other.label == label for other in planned):
                label = _slot(label, index)
            planned.append(_plan_source(variant, source, role, label))
        return planned

    data = variant.config.data
    return variant.graph.once((chosen, role, data.shard_mb, data.include_reasoning), plan)


def text_sources(variant: Variant) -> list[PlannedSource]:
    return plan_sources(variant, TEXT)


def validation_sources(variant: Variant) -> list[PlannedSource]:
    return plan_sources(variant, DATA_ROLES["validation"])


def text_shards(variant: Variant) -> list[TextShard]:
    return [
        TextShard(source, job, (index, count))
        for source in text_sources(variant)
        for job, count in zip(source.jobs, source.shard_counts, strict=True)
        for index in range(count)
    ]


def ranked_on(variant: Variant) -> Ref | None:
    """The validation documents that a run is scored on. An experiment is scored on those of its base."""
    split = (variant.base and variant.base.job("split")) or variant.job("split")
    return split.ref("val.") if split else None


def overlap_rules(variant: Variant) -> OverlapSettings:
    """An experiment cannot turn off its base's decontamination: it would win the ranking by training on the overlap."""
    rules = variant.config.data.clean
    base = (variant.base or variant).config.data.clean
    if base.decontaminate and not rules.decontaminate:
        rules = base
    return rules.narrowed(OverlapSettings)
