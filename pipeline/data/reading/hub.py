"""Reads a Hub data set, or a local folder in the same layout, through `datasets`."""

from collections.abc import Iterator
from pathlib import Path

from pipeline.config.data import Source
from pipeline.data.reading.records import Record
from pipeline.data.reading.tables import arrow_record
from pipeline.errors import UserError
from pipeline.store.atomic import read_note, write_json


def _failure(source: Source, error: Exception) -> UserError:
    reason = " ".join(str(error.__cause__ or error).split())[:400]
    return UserError(f"hub: {source.hub}: cannot read the data set: {reason}")


def resolve_revision(source: Source, work: Path) -> str | None:
    """The commit, asked for once: a second attempt after a failure reads the same one."""
    if Path(source.hub or "").expanduser().is_dir():
        return None
    record = work / "revision.json"
    if not read_note(record):
        from huggingface_hub import HfApi

        try:
            commit = HfApi().dataset_info(source.hub or "", revision=source.revision, timeout=60).sha
        except Exception as error:  # The client raises the errors of several libraries.
            raise _failure(source, error) from None
        write_json(record, {"revision": commit})
    return str(read_note(record)["revision"])


def read_hub(source: Source, revision: str | None, work: Path) -> Iterator[Record]:
    import datasets

    datasets.disable_progress_bars()
    name = source.hub if revision else str(Path(source.hub or "").expanduser())
    try:
        if not revision and any(Path(name or "", file).exists() for file in ("state.json", "dataset_dict.json")):
            saved = datasets.load_from_disk(name)
            rows = saved[source.split] if isinstance(saved, datasets.DatasetDict) else saved
        else:
            # The shared cache knows a local file by its date, and so could serve an edited one stale.
            cache = None if revision else str(work / "cache")
            rows = datasets.load_dataset(
                name, source.config, split=source.split, revision=revision, streaming=source.streaming, cache_dir=cache
            )
        for number, row in enumerate(rows, 1):
            yield arrow_record(number, row)
    except Exception as error:
        raise _failure(source, error) from None
