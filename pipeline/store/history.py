"""What was last run in a working directory. Jobs record it, so a dry run or a refused run changes nothing."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from pipeline.store.atomic import read_json_or_empty, write_json


def last_invocation(store: Path) -> dict[str, Any]:
    """The `configfiles` and `overrides` of the last run's command line."""
    return read_json_or_empty(store / "command.json")


def last_keys(store: Path) -> dict[str, str]:
    """The key of the job that last ran, or was published, in each slot."""
    return {slot: job["key"] for slot, job in read_json_or_empty(store / "last-run.json").items()}


def remember(store: Path, invocation: Mapping[str, Any], keys: Mapping[str, str]) -> None:
    with FileLock(store / "history.lock"):
        if invocation != last_invocation(store):
            write_json(store / "command.json", invocation)
        known = last_keys(store)
        if not keys.items() <= known.items():
            write_json(store / "last-run.json", {slot: {"key": key} for slot, key in {**known, **keys}.items()})
