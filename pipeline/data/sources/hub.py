"""Reads a Hub data set shard by shard through `datasets`, or a local folder with the same layout.

A shard's rows are saved unchanged. One later pass over all shards makes the documents, so that caps, schema detection
and row numbers don't depend on which job fetched which shard, or in how many attempts.
"""

import glob
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub
import pyarrow as pa

from pipeline.config.data import Source
from pipeline.data.formats.parquet import arrow_columns, arrow_record, rows_of
from pipeline.data.records import Record
from pipeline.data.sources.hub_client import reading, retrying
from pipeline.data.sources.hub_listing import HubListing, shard_file
from pipeline.data.sources.hub_lookup import load_builder, url_of
from pipeline.engine.jobs.job_output import counted
from pipeline.store.atomic import replacing

log = logging.getLogger(__name__)

BATCH_ROWS = 1000


def _location(source: Source, commit: str, file: str) -> str:
    name = source.hub or ""
    if not source.streaming:
        return huggingface_hub.hf_hub_download(name, file, repo_type="dataset", revision=commit)
    cached = huggingface_hub.try_to_load_from_cache(name, file, repo_type="dataset", revision=commit)
    return cached if isinstance(cached, str) else url_of(source, commit, file)


def _open_shard(source: Source, listing: HubListing, shard: int) -> Any:
    if listing.files:
        pattern = glob.escape(_location(source, listing.commit, listing.files[shard]))
        features = listing.features and datasets.Features.from_dict(listing.features)
        return datasets.load_dataset(
            listing.builder, data_files=pattern, split="train", streaming=True, features=features, **listing.options
        )
    builder = load_builder(source, listing.commit)
    if source.streaming:
        return builder.as_streaming_dataset(source.split)
    builder.download_and_prepare()
    return builder.as_dataset(source.split)


def fetch_shard(source: Source, listing: HubListing, shard: int, path: Path) -> Iterator[pa.Table]:
    """Yields a shard's rows as Arrow tables. Once all have been consumed, the shard is saved at `path`."""
    name = f"{source.hub}: {listing.files[shard]}" if listing.files else source.hub or ""
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with replacing(path) as scratch, scratch.open("wb") as file:
        for table in _tables(source, listing, shard, name):
            # One Arrow stream for each table, since the column types of a CSV file can change from batch to batch.
            with pa.ipc.new_stream(file, table.schema, options=options) as writer:
                writer.write_table(table)
            yield table
    log.info("%s: fetched (%d of %d)", name, shard + 1, len(listing.shards), extra=counted({"shards fetched": 1}))


def _tables(source: Source, listing: HubListing, shard: int, name: str) -> Iterator[pa.Table]:
    with reading(name), retrying():
        yield from _open_shard(source, listing, shard).with_format("arrow").iter(BATCH_ROWS)


def _saved_tables(path: Path) -> Iterator[pa.Table]:
    with pa.OSFile(str(path)) as file:
        while file.tell() < file.size():
            yield pa.ipc.open_stream(file).read_all()


def read_hub(source: Source, listing: HubListing, fetched: Sequence[Path], work: Path) -> Iterator[Record]:
    """Yields the rows of all shards. A shard that is in none of the `fetched` folders is downloaded into `work`."""
    number = 0
    for shard in listing.shards:
        saved = [path for folder in (*fetched, work) if (path := shard_file(folder, shard)).exists()]
        for table in _saved_tables(saved[0]) if saved else fetch_shard(source, listing, shard, shard_file(work, shard)):
            with reading(source.hub or ""):
                columns = datasets.Features.from_arrow_schema(table.schema).decode_batch(arrow_columns(table))
            for row in rows_of(columns):
                number += 1
                yield arrow_record(number, row)


def read_folder(source: Source, folder: Path, work: Path) -> Iterator[Record]:
    with reading(source.hub or ""):
        if any((folder / file).exists() for file in ("state.json", "dataset_dict.json")):
            saved = datasets.load_from_disk(str(folder))
            rows = saved[source.split] if isinstance(saved, datasets.DatasetDict) else saved
        else:
            # The shared cache identifies a local file by its date, and so could return old rows for an edited file.
            cache = str(work / "cache")
            rows = datasets.load_dataset(
                str(folder), source.config, split=source.split, streaming=source.streaming, cache_dir=cache
            )
        for number, row in enumerate(rows, 1):
            yield arrow_record(number, row)
