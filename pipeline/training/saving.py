"""Saves a run's weights as a model folder, with the record of how they were trained."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipeline.data.batches import validation_batches
from pipeline.models.abilities import SupportsCalibration
from pipeline.models.base import LanguageModel
from pipeline.models.folders import TrainingInfo, save_model
from pipeline.models.provenance import Lineage
from pipeline.training.spec import TrainingSpec

CALIBRATION_ROWS = 32


def _provenance(spec: TrainingSpec, record: dict[str, Any]) -> TrainingInfo:
    start = spec.start
    seq_len = start.training.seq_len if start and spec.chat else spec.train.length
    precision: str = spec.settings.save_precision
    if precision == "start":
        precision = start.training.precision if start else "fp32"
    lineage = (start.training.lineage if start else Lineage()).trained_on(spec.datasets)
    return TrainingInfo(
        stage=spec.stage,
        step=record["step"],
        tokens=record["tokens"],
        val_loss=record.get("val_loss"),
        seq_len=seq_len,
        chat=spec.chat,
        precision=precision,
        lineage=lineage,
        longest_seq_len=max(spec.train.length, start.training.longest_seq_len if start else 0),
        answers=spec.answers,
    )


def save_weights(
    folder: Path,
    spec: TrainingSpec,
    model: LanguageModel,
    weights: dict[str, Tensor],
    record: dict[str, Any],
    *,
    whole: bool,
) -> None:
    """`record` has the metrics of the weights' step. Unless the folder must be `whole`, it may omit frozen weights."""
    settings = model.settings
    if isinstance(model, SupportsCalibration) and not spec.supervision:  # RL has no rows to calibrate on.
        batches = validation_batches(spec.validation, min(len(spec.validation), CALIBRATION_ROWS), 1)
        rows = ((torch.from_numpy(batch.inputs), torch.from_numpy(batch.targets)) for batch in batches)
        settings = model.calibrated(weights, rows)
    save_model(folder, model, weights, spec.tokenizer, _provenance(spec, record), settings, whole=whole)
