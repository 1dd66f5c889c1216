"""Reads manifests, checks their format version, and sums the counts that they record."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pipeline.errors import UserError
from pipeline.store.atomic import read_json

FORMAT_VERSION = 1


def check_version(record: Mapping[str, Any], path: Path) -> None:
    version = record.get("format_version")
    if not isinstance(version, int):
        raise UserError(f"{path}: has no format_version, so it is damaged or snakelm did not write it")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path}: has format version {version}, and this snakelm reads up to version {FORMAT_VERSION}. "
            "It was written by a newer snakelm: upgrade to open it."
        )


def read_versioned(path: Path, section: str | None = None) -> dict[str, Any]:
    """Reads a JSON file that snakelm wrote, or snakelm's `section` of another tool's file, and checks its version."""
    try:
        record = dict(read_json(path))
        record = dict(record.get(section, {})) if section else record
    except OSError as error:
        raise UserError(f"{path}: cannot read it: {error.strerror}") from None
    except (ValueError, TypeError) as error:
        remedy = "For a result, `snakelm verify --repair` lets the next run rebuild it."
        raise UserError(f"{path}: is damaged ({error}). {remedy}") from None
    check_version(record, path)
    return record


def add_counts(parts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Sum nested counts key by key. Lists are joined, and other values keep the last."""
    total: dict[str, Any] = {}
    for part in parts:
        for key, value in part.items():
            if isinstance(value, Mapping):
                total[key] = add_counts([total.get(key, {}), value])
            elif key in total and isinstance(value, int | list) and not isinstance(value, bool):
                total[key] = total[key] + value
            else:
                total[key] = value
    return total


def describe_dropped(dropped: Mapping[str, int]) -> str:
    """The end of a log line, such as ", dropped 3 (empty), 1 (exact duplicate)"."""
    counts = ", ".join(f"{count:,} ({reason})" for reason, count in dropped.items())
    return f", dropped {counts}" if counts else ""


def counts_by_source(jobs: Iterable[tuple[str | None, Mapping[str, Any]]]) -> dict[str, dict[str, Any]]:
    """Sums the counts of each data source, given each job's source (or None) and its manifest.

    A job that merges several sources lists its counts for each under `source_counts`, in the sources' order.
    """
    found: dict[str, list[Mapping[str, Any]]] = {}
    for source, manifest in jobs:
        if source:
            found.setdefault(source, []).append(manifest.get("counts", {}))
        joined = manifest.get("source_counts", [])
        for own, counts in zip(reversed(found.values()), reversed(joined), strict=False):
            own.append(counts)
    return {source: add_counts(counts) for source, counts in found.items()}
