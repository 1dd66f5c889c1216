"""Finds duplicates across all shards, and writes the validation documents."""

import logging
import sys
from typing import Any

from pipeline.config.base import Settings
from pipeline.config.data import DataSettings, DuplicateSettings, TextSplitSettings
from pipeline.engine.jobs.runner import main
from pipeline.engine.planning.declarations import Stage, Task
from pipeline.engine.planning.variant import Variant
from pipeline.stages.planning import estimates
from pipeline.stages.planning.sources import (
    SOURCE_STAGES,
    numbered,
    ranked_on,
    source_inputs,
    text_shards,
    validation_sources,
)
from pipeline.store.jobs import Job

log = logging.getLogger("pipeline.stages")


_TEXT_KEYS = {"text", "validation", "shard_mb", "clean", *TextSplitSettings.model_fields}


class SplitDataSettings(TextSplitSettings):
    clean: DuplicateSettings


class SplitSettings(Settings):
    data: SplitDataSettings
    shards: tuple[tuple[int, int], ...]
    ranked: bool = False
    """Experiments are ranked on its validation documents, so their copies are dropped in any case."""


def _needs_base_validation(data: DataSettings, base: DataSettings) -> bool:
    """Whether an experiment's own split may differ from the base's validation documents, on which it is scored."""
    has_same_validation = bool(data.validation) and data.validation == base.validation
    differs = any(getattr(data, key) != getattr(base, key) for key in _TEXT_KEYS)
    return bool(base.text) and not has_same_validation and differs


def plan(variant: Variant) -> list[Job]:
    data = variant.config.data
    if not data.text:
        return []
    base = (variant.base or variant).config.data
    shards = text_shards(variant)
    inputs = numbered("documents", (shard.job for shard in shards))
    inputs |= numbered("fingerprints", variant.jobs("fingerprint"))
    inputs |= source_inputs("validation", validation_sources(variant))
    base_validation = ranked_on(variant) if _needs_base_validation(data, base) else None
    if base_validation:
        inputs["ranked on/0"] = base_validation
    splitting = {} if data.validation or base_validation else dict(data.narrowed(TextSplitSettings))
    settings = SplitSettings(
        data=SplitDataSettings(clean=data.clean.narrowed(DuplicateSettings), **splitting),
        shards=tuple(shard.place for shard in shards),
        ranked=not data.clean.exact_duplicates and bool(base_validation or (base.text and base.clean.exact_duplicates)),
    )
    return [variant.add("split", settings, inputs=inputs)]


def run(task: Task[SplitSettings]) -> dict[str, Any]:
    from pipeline.data.cleaning.fingerprints import Fingerprints
    from pipeline.data.cleaning.splitting import split

    settings = task.settings
    counts = split(
        list(zip(task.input_files("documents", "documents.parquet"), settings.shards, strict=True)),
        [Fingerprints(folder) for folder in task.inputs("fingerprints")],
        task.input_files("validation", "documents.parquet") + task.input_files("ranked on", "val.parquet"),
        settings.data,
        settings.data.clean,
        task.out,
        task.work,
        ranked=settings.ranked,
    )
    log.info(f"{counts['validation_documents']:,} validation documents ({counts['validation_bytes'] / 1e6:.3g} MB)")
    return {"counts": counts}


STAGE = Stage(
    name="split",
    title="Splitting",
    settings=SplitSettings,
    plan=plan,
    run=run,
    reads=(*SOURCE_STAGES, "fingerprint", "split"),
    estimate=estimates.indexing,
)


if __name__ == "__main__":
    sys.exit(main(STAGE))
