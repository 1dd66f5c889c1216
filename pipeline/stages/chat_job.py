"""Reads the parts of a job file that the stages for chats and for preference pairs share."""

from typing import Any

from pipeline.config.data import DataSettings
from pipeline.config.models import saved_settings
from pipeline.data.chats.selection import Selection, select
from pipeline.data.cleaning.contamination import benchmark_texts
from pipeline.store.manifests import read_versioned
from pipeline.store.runner import Task


def row_limits(task: Task) -> dict[str, Any]:
    """A Hub model's are known only once it has been downloaded."""
    if "model" not in task.job.inputs:
        return dict(task.job.settings["model"])
    model = saved_settings(read_versioned(task.model("model"), "snakelm")["model"])
    return {"max_seq_len": model.max_seq_len, "can_pack": model.packs}


def read_selection(task: Task, data: DataSettings) -> Selection:
    sources, named, benchmarks = (
        [folder / "documents.parquet" for folder in task.inputs(name)] for name in ("train", "validation", "benchmark")
    )
    return select(sources, named, benchmark_texts(benchmarks), data, task.work)
