"""Reads a source, or a group of its files, into `documents.parquet`."""

import logging
import sys
from pathlib import Path
from typing import Any

from pipeline.config.data import Source
from pipeline.data.documents import write_documents
from pipeline.data.reading.ingest import Ingest
from pipeline.data.reading.origins import open_source
from pipeline.store.runner import Task, main

log = logging.getLogger("pipeline.stages")


def run(task: Task) -> dict[str, Any]:
    settings, options = task.job.settings, task.job.options
    source = Source(**settings["source"], **{key: options[key] for key in ("path", "hub", "streaming")})
    role, remote = settings["role"], dict[str, Any]()
    origins = open_source(source, {name: Path(path) for name, path in task.job.paths.items()}, role, task.work, remote)
    ingest = Ingest(source, role)
    written, size = write_documents(task.out / "documents.parquet", ingest.documents(origins, alone=settings["alone"]))
    counts = ingest.counts(required=settings["alone"])
    dropped = "".join(f", dropped {count:,} {reason}" for reason, count in counts["dropped"].items())
    pieces = f" as {written:,} documents" if counts["read"] > counts["records"] else ""
    log.info(f"{options['label']}: read {counts['records']:,} records{pieces} ({size / 1e6:.3g} MB){dropped}")
    counts |= {"kept": written} if role == "validation" else {}
    counts |= {"skipped_files": options["skipped"]} if options.get("skipped") else {}
    return {"counts": counts} | ({"remote": remote} if remote else {})


if __name__ == "__main__":
    sys.exit(main(run))
