"""Pins a Hub data set to a commit, and finds the files of its split and how `datasets` reads them."""

import dataclasses
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub
from huggingface_hub.errors import CachedRepoTreeNotFoundError, LocalEntryNotFoundError, RevisionResolutionError

from pipeline.config.data import Source
from pipeline.data.sources.hub_client import reading, retrying
from pipeline.data.sources.hub_listing import HubListing
from pipeline.store.atomic import read_json_or_empty
from pipeline.store.hashing import hash_value

# The builders that read each file by itself. Others join files, such as pictures with their captions.
BY_FILE = ("arrow", "csv", "json", "parquet", "text")
NOT_OPTIONS = ("name", "version", "description", "data_dir", "data_files", "features")


def url_of(source: Source, commit: str, file: str = "") -> str:
    return f"hf://datasets/{source.hub}@{commit}/{file}"


def _commit(name: str, revision: str | None) -> str:
    try:
        return huggingface_hub.HfApi().resolve_revision(name, repo_type="dataset", revision=revision).resolved
    except RevisionResolutionError:
        snapshots = Path(huggingface_hub.constants.HF_HUB_CACHE, f"datasets--{name.replace('/', '--')}", "snapshots")
        if cached := sorted(path.name for path in snapshots.glob("*")):
            raise ConnectionError(
                f"the Hub cannot be reached, and the cache doesn't say which commit '{revision or 'main'}' is. "
                f"To read a cached commit, set revision: {' or '.join(cached)}"
            ) from None
        raise


def _snapshot(name: str, commit: str) -> str | None:
    """The folder of a complete `hf download`, if the cache has one and the file list that proves it complete."""
    with suppress(CachedRepoTreeNotFoundError, LocalEntryNotFoundError):
        huggingface_hub.get_cached_repo_tree(name, repo_type="dataset", revision=commit)
        return huggingface_hub.snapshot_download(name, repo_type="dataset", revision=commit, local_files_only=True)
    return None


def load_builder(source: Source, commit: str) -> Any:
    name = source.hub or ""
    builder = datasets.load_dataset_builder(_snapshot(name, commit) or name, source.config, revision=commit)
    # After any failure, `datasets` falls back on whichever commit it prepared last.
    if builder.name == "cache" and builder.hash != commit:
        raise ConnectionError(f"the Hub cannot be reached, and the cache has commit {builder.hash}, not {commit}")
    return builder


def _options(config: Any) -> dict[str, Any]:
    usual = type(config)()
    names = (field.name for field in dataclasses.fields(config) if field.name not in NOT_OPTIONS)
    return {name: getattr(config, name) for name in names if getattr(config, name) != getattr(usual, name)}


def _list(source: Source, commit: str) -> HubListing:
    builder = load_builder(source, commit)
    is_expression = source.split == "all" or not re.fullmatch(r"[\w.]+", source.split)  # Such as train[:10%].
    if builder.name not in BY_FILE or is_expression:
        return HubListing(commit)
    features = builder.as_streaming_dataset(source.split).features
    snapshot = _snapshot(source.hub or "", commit)
    root = f"{snapshot}/" if snapshot else url_of(source, commit)
    paths = builder.config.data_files[source.split]
    if not all(path.startswith(root) for path in paths):
        return HubListing(commit)
    files = [path.removeprefix(root) for path in paths]
    return HubListing(commit, files, builder.name, _options(builder.config), features and features.to_dict())


def list_hub(source: Source) -> HubListing:
    """Resolves the revision and lists the split's files. Without a network, both come from the Hub's cache."""
    name = source.hub or ""
    with reading(name), retrying():
        commit = _commit(name, source.revision)
        fields = [field.name for field in dataclasses.fields(HubListing)]
        key = hash_value([name, commit, source.config, source.split, fields])
        cached = Path(huggingface_hub.constants.HF_ASSETS_CACHE, "snakelm", key)
        if read_json_or_empty(cached / "listing.json"):
            return HubListing.read(cached)
        listing = _list(source, commit)
    if listing.files:
        with suppress(OSError):  # The cache may be read-only.
            listing.write(cached)
    return listing
