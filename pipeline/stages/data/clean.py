"""Writes one shard's training documents, without those that were dropped or held out."""

import logging
import sys
from typing import Any

from pipeline.config.base import Settings, Unkeyed
from pipeline.config.data import OverlapSettings
from pipeline.config.data_roles import TEXT_BENCHMARKS
from pipeline.engine.jobs.job_output import counted
from pipeline.engine.jobs.runner import main
from pipeline.engine.planning.declarations import Result, Stage, Task
from pipeline.engine.planning.variant import Variant
from pipeline.stages.planning import estimates
from pipeline.stages.planning.sources import (
    SOURCE_STAGES,
    plan_sources,
    shard_name,
    source_inputs,
    source_parts,
    text_shards,
    text_sources,
    validation_sources,
)
from pipeline.store.jobs import Job
from pipeline.store.manifests import describe_dropped
from pipeline.store.publishing import Part

log = logging.getLogger("pipeline.stages")


class CleanDataSettings(Settings):
    clean: OverlapSettings


class CleanJobSettings(Settings):
    shard: tuple[int, int]
    data: CleanDataSettings
    label: Unkeyed[str]


def _overlap_rules(variant: Variant) -> OverlapSettings:
    """An experiment that trained on what overlaps the validation documents would win the ranking by that."""
    rules = variant.config.data.clean
    base = (variant.base or variant).config.data.clean
    if base.decontaminate and not rules.decontaminate:
        rules = base
    return rules.narrowed(OverlapSettings)


def plan(variant: Variant) -> list[Job]:
    split = variant.job("split")
    if split is None:
        return []
    data = CleanDataSettings(clean=_overlap_rules(variant))
    shared = {"validation": split.ref("val.")} | source_inputs("benchmark", plan_sources(variant, TEXT_BENCHMARKS))
    return [
        variant.add(
            "clean",
            CleanJobSettings(shard=shard.place, data=data, label=shard.source.label),
            slot=f"clean {number}",
            inputs={"documents": shard.job.ref(), "verdicts": split.ref(f"verdicts-{number:05d}.npy")} | shared,
        )
        for number, shard in enumerate(text_shards(variant))
    ]


def run(task: Task[CleanJobSettings]) -> dict[str, Any]:
    import numpy as np

    from pipeline.data.cleaning.contamination import Contamination, benchmark_texts, training_documents
    from pipeline.data.cleaning.verdicts import Verdict, dropped
    from pipeline.data.documents import read_documents, write_documents

    settings = task.settings
    contamination = Contamination(
        [document.text for document in read_documents(task.input("validation") / "val.parquet")],
        benchmark_texts(task.input_files("benchmark", "documents.parquet")),
        settings.data.clean,
    )
    verdicts = np.load(task.input("verdicts") / task.job.inputs["verdicts"].part)
    source = task.input("documents") / "documents.parquet"
    documents = training_documents(source, settings.shard, verdicts, contamination)
    count, size = write_documents(task.out / "train.parquet", documents)
    log.info(
        f"{settings.label}: {count:,} training documents{describe_dropped(dropped(verdicts))}",
        extra=counted({"training documents": count}, dropped(verdicts)),
    )
    kept = count + int((verdicts == Verdict.VALIDATION).sum())
    return {"counts": {"kept": kept, "dropped": dropped(verdicts), "train_documents": count, "train_bytes": size}}


def _parts(variant: Variant) -> list[Part]:
    parts = source_parts(text_sources(variant) + validation_sources(variant))
    parts.append(Part(variant.jobs("split")[0].entry_name, {"val.parquet": "val.parquet"}))
    shards = text_shards(variant)
    for number, (shard, job) in enumerate(zip(shards, variant.jobs("clean"), strict=True)):
        name = shard_name("train", number, len(shards), ".parquet")
        parts.append(Part(job.entry_name, {"train.parquet": name}, shard.source.label))
    return parts


STAGE = Stage(
    name="clean",
    title="Cleaning",
    settings=CleanJobSettings,
    plan=plan,
    run=run,
    reads=(*SOURCE_STAGES, "split"),
    publishes=Result(
        "data",
        ("val.parquet",),
        further_files=r"train(-\d+)?\.parquet",
        needs="needs data.text in the config",
        parts=_parts,
    ),
    estimate=estimates.streaming,
    intermediate=True,
)


if __name__ == "__main__":
    sys.exit(main(STAGE))
