"""Reads a source, or a group of its files, into `documents.parquet`."""

import logging
import sys
from typing import Any

from pipeline.config.jobs import SourceJobSettings
from pipeline.stages.planning import estimates
from pipeline.store.manifests import describe_dropped
from pipeline.workflow.declarations import Stage, Task
from pipeline.workflow.runner import main

log = logging.getLogger("pipeline.stages")


def run(task: Task[SourceJobSettings]) -> dict[str, Any]:
    from pipeline.data.documents import write_documents
    from pipeline.data.reading.ingest import Ingest
    from pipeline.data.reading.origins import open_source

    settings = task.settings
    remote: dict[str, Any] = {}
    origins = open_source(settings.source, task.files, settings.role, task.work, remote)
    ingest = Ingest(settings.source, settings.role, include_reasoning=settings.include_reasoning)
    written, size = write_documents(task.out / "documents.parquet", ingest.documents(origins, alone=settings.alone))
    counts = ingest.counts(required=settings.alone)
    log.info(
        f"{settings.label}: read {counts['records']:,} records"
        + (f" as {written:,} documents" if counts["read"] > counts["records"] else "")
        + f" ({size / 1e6:.3g} MB){describe_dropped(counts['dropped'])}"
    )
    if settings.role == "validation":
        counts["kept"] = written
    if settings.skipped:
        counts["skipped_files"] = settings.skipped
    return {"counts": counts, "remote": remote} if remote else {"counts": counts}


STAGE = Stage(
    name="ingest",
    title="Reading",
    settings=SourceJobSettings,
    run=run,
    estimate=estimates.streaming,
    intermediate=True,
)


if __name__ == "__main__":
    sys.exit(main(STAGE))
