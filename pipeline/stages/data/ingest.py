"""Reads a source, or a group of its files, into `documents.parquet`."""

import logging
import os
import sys
from typing import Any

from pipeline.config.data import Source
from pipeline.config.file_types import ARCHIVES, DOCUMENTS, format_of
from pipeline.config.jobs import SourceJobSettings
from pipeline.config.urls import url_variable
from pipeline.engine.jobs.job_output import counted
from pipeline.engine.jobs.runner import main
from pipeline.engine.planning.declarations import Stage, Task
from pipeline.errors import UserError
from pipeline.machine import available_cpus
from pipeline.stages.planning import estimates
from pipeline.store.entries import Entry
from pipeline.store.hashing import hash_value
from pipeline.store.jobs import CONVERTED, Job
from pipeline.store.manifests import add_counts, describe_dropped

log = logging.getLogger("pipeline.stages")


def _threads(job: Job) -> int | None:
    """All cores for PDFs and other documents, which are converted in parallel. Otherwise one."""
    kinds = {job.settings["source"]["format"], *map(format_of, job.files)}
    return None if kinds & {*DOCUMENTS, *ARCHIVES} else 1


def _with_secrets(settings: SourceJobSettings) -> Source:
    """The source with its URL's login and query. Job files omit them, so they come from the environment."""
    if not settings.url:
        return settings.source
    variable = url_variable(settings.url["id"])
    url = os.environ.get(variable, settings.source.url)
    if hash_value(url) != settings.url["id"]:
        raise UserError(f"{settings.label}: its job file has no login or query. Set {variable} to the whole URL.")
    return settings.source.model_copy(update={"path": url})


def run(task: Task[SourceJobSettings]) -> dict[str, Any]:
    from pipeline.data.documents import write_documents
    from pipeline.data.ingest import Ingest
    from pipeline.data.reader import SourceReader

    settings = task.settings
    threads = min(task.threads, available_cpus())
    converted = Entry(task.store / CONVERTED).out
    reader = SourceReader(_with_secrets(settings), settings.role, task.work, threads, converted, task.inputs("fetched"))
    ingest = Ingest(reader, include_reasoning=settings.include_reasoning)
    written, size = write_documents(task.out / "documents.parquet", ingest.documents(task.files, alone=settings.alone))
    counts = ingest.counts(required=settings.alone)
    conversion = reader.conversion
    log.info(
        f"{settings.label}: read {counts['records']:,} records"
        + (f" as {written:,} documents" if counts["read"] > counts["records"] else "")
        + f" ({size / 1e6:.3g} MB){describe_dropped(counts['dropped'])}"
        + (f", converted {conversion.converted:,}" if conversion.converted or conversion.reused else "")
        + (f" and reused {conversion.reused:,} earlier conversions" if conversion.reused else ""),
        extra=counted({"records": counts["records"], "bytes": size}, counts["dropped"]),
    )
    if not settings.source.encoding and (guesses := reader.stats.guessed_encodings()):
        log.info(f"{settings.label}: guessed the encoding of {guesses}. The source's 'encoding' overrides that.")
    for note in reader.stats.notes():
        log.info(f"{settings.label}: {note}")
    for warning in reader.stats.warnings(settings.role):
        log.warning(f"Warning: {settings.label}: {warning}")
    if settings.role == "validation":
        counts["kept"] = written
    if settings.skipped:
        counts = add_counts([counts, {"skipped_files": settings.skipped}])
    return {"counts": counts, "remote": reader.remote} if reader.remote else {"counts": counts}


STAGE = Stage(
    name="ingest",
    title="Reading",
    settings=SourceJobSettings,
    run=run,
    threads=_threads,
    estimate=estimates.streaming,
    intermediate=True,
)


if __name__ == "__main__":
    sys.exit(main(STAGE))
