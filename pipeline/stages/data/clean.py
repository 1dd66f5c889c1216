"""Writes one shard's training documents, without duplicates, validation text and held-out examples."""

import logging
import sys
from collections.abc import Iterator
from typing import Any

from pipeline.config.base import Settings, Unkeyed
from pipeline.config.data import OverlapSettings
from pipeline.config.data_roles import TEXT_BENCHMARKS
from pipeline.engine.jobs.job_output import counted
from pipeline.engine.jobs.runner import main
from pipeline.engine.planning.declarations import Result, Stage, Task
from pipeline.engine.planning.graph import FINDINGS
from pipeline.engine.planning.variant import Variant
from pipeline.stages.planning import estimates
from pipeline.stages.planning.roles import CUTS_FILE
from pipeline.stages.planning.sources import (
    SOURCE_STAGES,
    overlap_rules,
    plan_sources,
    shard_name,
    source_inputs,
    source_parts,
    text_shards,
    text_sources,
    validation_sources,
)
from pipeline.store.atomic import read_json
from pipeline.store.entries import Entry
from pipeline.store.jobs import STORE, Job
from pipeline.store.manifests import describe_dropped
from pipeline.store.publishing import Part

log = logging.getLogger("pipeline.stages")


class CleanDataSettings(Settings):
    clean: OverlapSettings


class CleanJobSettings(Settings):
    shard: tuple[int, int]
    data: CleanDataSettings
    label: Unkeyed[str]


def _keeps_other_cuts(job: Job) -> bool:
    """Whether `keep` holds on to text from which the examples that are held out now were not cut."""
    stored = Entry.of(STORE, job).job() if job.kept and job.files else None
    return stored is not None and stored.files != job.files


def plan(variant: Variant) -> list[Job]:
    split = variant.job("split")
    if split is None:
        return []
    data = CleanDataSettings(clean=overlap_rules(variant))
    shared = {"validation": split.ref("val.")} | source_inputs("benchmark", plan_sources(variant, TEXT_BENCHMARKS))
    scans = variant.jobs("scan")
    jobs = [
        variant.add(
            "clean",
            CleanJobSettings(shard=shard.place, data=data, label=shard.source.label),
            slot=f"clean {number}",
            inputs={"documents": shard.job.ref(), "verdicts": split.ref(f"verdicts-{number:05d}.npy")} | shared,
            findings=scans[number].ref(CUTS_FILE) if scans else None,
        )
        for number, shard in enumerate(text_shards(variant))
    ]
    if any(map(_keeps_other_cuts, jobs)):
        variant.graph.notices.append(
            "warning: keep: the pretraining text contains held-out examples that the kept model may have been trained "
            "on, so its scores may be too good. Remove `keep` to train without them."
        )
    return jobs


def run(task: Task[CleanJobSettings]) -> dict[str, Any]:
    import numpy as np

    from pipeline.data.cleaning.contamination import Contamination, benchmark_texts, training_documents
    from pipeline.data.cleaning.cuts import without
    from pipeline.data.cleaning.verdicts import Verdict, dropped
    from pipeline.data.documents import Document, read_documents, write_documents

    settings = task.settings
    contamination = Contamination(
        [document.text for document in read_documents(task.input("validation") / "val.parquet")],
        benchmark_texts(task.input_files("benchmark", "documents.parquet")),
        settings.data.clean,
    )
    verdicts = np.load(task.input("verdicts") / task.job.inputs["verdicts"].part)
    cuts = dict(read_json(task.files[FINDINGS])) if task.files else {}
    source = task.input("documents") / "documents.parquet"

    def documents() -> Iterator[Document]:
        for index, document in training_documents(source, settings.shard, verdicts, contamination):
            remainder = without(document, cuts[index]) if index in cuts else document
            if index in cuts and not remainder.text.strip():
                verdicts[index] = Verdict.PROMPT_HELD_OUT
            else:
                yield remainder

    count, size = write_documents(task.out / "train.parquet", documents())
    cut_passages = sum(len(ranges) for index, ranges in cuts.items() if verdicts[index] == Verdict.TRAIN)
    cut = f", passages cut for their held-out prompts: {cut_passages:,}" if cut_passages else ""
    totals = {"training documents": count} | (
        {"passages cut for their held-out prompts": cut_passages} if cut_passages else {}
    )
    log.info(
        f"{settings.label}: {count:,} training documents{describe_dropped(dropped(verdicts))}{cut}",
        extra=counted(totals, dropped(verdicts)),
    )
    kept = count + int((verdicts == Verdict.VALIDATION).sum())
    counts = {"kept": kept, "dropped": dropped(verdicts), "train_documents": count, "train_bytes": size}
    return {"counts": counts | ({"cut_passages": cut_passages} if cut_passages else {})}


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
