"""Writes the last trained model for use elsewhere: as GGUF, or with its ternary weights packed."""

import logging
import sys
from typing import Any

from pipeline.export.gguf_file import write_gguf
from pipeline.export.packed import write_packed
from pipeline.store.atomic import files_under
from pipeline.store.runner import Task, main

log = logging.getLogger("pipeline.stages")


def run(task: Task) -> dict[str, Any]:
    settings = task.job.settings
    if settings["format"] == "gguf":
        write_gguf(task.model("model"), task.out / "model.gguf", settings["export"]["type"])
    else:
        write_packed(task.model("model"), task.out / "packed")
    log.info(f"{sum(path.stat().st_size for path in files_under(task.out).values()) / 1e6:,.1f} MB")
    return {}


if __name__ == "__main__":
    sys.exit(main(run))
