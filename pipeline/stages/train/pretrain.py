"""Pretraining: cross-entropy on windows of the token files."""

import sys
from typing import Any

from pipeline.config.base import Settings
from pipeline.config.data import DataSeedSettings
from pipeline.config.jobs import TrainingJobSettings
from pipeline.config.training import PretrainSettings
from pipeline.engine.planning.declarations import Task
from pipeline.engine.planning.variant import Variant
from pipeline.stages.planning.models import TOKENIZER_STAGES, tokenizer_job
from pipeline.stages.planning.sources import numbered, text_sources
from pipeline.stages.planning.training import add_training, training_stage
from pipeline.store.jobs import Job
from pipeline.training.launch import main


class MixedSourceSettings(Settings):
    weight: float
    shards: int


class PretrainJobSettings(TrainingJobSettings):
    pretrain: PretrainSettings
    sources: tuple[MixedSourceSettings, ...]
    """In the order of the inputs `train`."""
    data: DataSeedSettings


def plan(variant: Variant) -> Job:
    *train, validation = variant.jobs("tokens")
    inputs = numbered("train", train) | {"validation": validation.ref(), "tokenizer": tokenizer_job(variant).ref()}
    sources = [MixedSourceSettings(weight=one.weight, shards=sum(one.shard_counts)) for one in text_sources(variant)]
    sources = sources or [MixedSourceSettings(weight=1.0, shards=len(train))]
    data = variant.config.data.narrowed(DataSeedSettings)
    return add_training(variant, "pretrain", inputs, sources=sources, data=data)


def run(task: Task[PretrainJobSettings]) -> dict[str, Any]:
    from pipeline.data.batches import TokenWindows
    from pipeline.data.token_files import TokenStream
    from pipeline.tokenization.base import load_tokenizer
    from pipeline.training.objectives import CROSS_ENTROPY
    from pipeline.training.run import train_task

    settings = task.settings
    tokenizer = load_tokenizer(task.input("tokenizer"))
    shards = iter(task.input_files("train", "tokens.bin"))
    streams = [TokenStream([next(shards) for _ in range(source.shards)], tokenizer) for source in settings.sources]
    weights = [source.weight for source in settings.sources]
    seq_len = settings.pretrain.seq_len
    separator = tokenizer.end_of_text if settings.pretrain.mask_documents else None
    validation = TokenStream([task.input("validation") / "tokens.bin"], tokenizer)
    return train_task(
        task,
        TokenWindows(streams, weights, seq_len, settings.data.seed, separator),
        TokenWindows([validation], [1.0], seq_len, separator=separator),
        CROSS_ENTROPY,
    )


STAGE = training_stage("pretrain", PretrainJobSettings, run, plan=plan, reads=TOKENIZER_STAGES)

if __name__ == "__main__":
    sys.exit(main(STAGE))
