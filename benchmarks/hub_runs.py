"""Builds snakelm's real trainer for a Hub model, without the workflow around it, for the benchmarks of fine-tuning."""

import argparse
import json
from pathlib import Path
from typing import Any

from benchmarks.running import command, measure

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROLES = {"sft": "chats", "dpo": "preferences"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path)
    parser.add_argument("--source", type=json.loads, default={}, help="further keys of the source, such as columns")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--keep", type=Path, help="work in this folder, and reuse what it holds")


def prepare(folder: Path, options: argparse.Namespace, stage: str = "sft", **data: Any) -> Path:
    """Downloads the model and tokenises the data. Returns the results folder."""
    data[ROLES[stage]] = {"path": str(options.data.absolute()), **options.source}
    measure(command(folder, {"data": data, stage: {"init": options.model}}, f"results/{ROLES[stage]}/manifest.json"))
    return folder / "results"


def trainer_for(results: Path, stage: str, keys: dict[str, Any], seed: int = 0) -> Any:
    """`keys` are those of the stage's config section. The others have the defaults of a Hub model."""
    import numpy as np

    from pipeline.config.root import with_stage_defaults
    from pipeline.config.training_stages import TRAINING_STAGES
    from pipeline.data.batches import PackedChats, PreferencePairs
    from pipeline.devices.runtime import Runtime
    from pipeline.models.hub.settings import HubSettings
    from pipeline.tokenization.base import ChatStyle
    from pipeline.training.budget import resolve_settings
    from pipeline.training.objectives import CROSS_ENTROPY, preference
    from pipeline.training.spec import TrainingSpec
    from pipeline.training.start_model import load_start
    from pipeline.training.trainer import Trainer

    kind = TRAINING_STAGES[stage]
    settings = kind.settings_class()(**with_stage_defaults(kind, HubSettings(), keys))
    runtime = Runtime.start("cpu", settings.precision)
    start = load_start(results / "start" / "model", {}, settings, seed, chats=True)
    rows = [PackedChats.of(results / ROLES[stage], part) for part in ("train", "val")]
    objective = CROSS_ENTROPY
    if stage == "dpo":  # The reference's scores don't change a step's time.
        rows = [PreferencePairs(part, np.zeros(len(part), np.float32)) for part in rows]
        objective = preference(settings.beta)
    model = start.model.settings
    spec = TrainingSpec(stage, settings, model, start.tokenizer, *rows, seed, start, ChatStyle(), objective=objective)
    return Trainer(spec, resolve_settings(spec, runtime), runtime)
