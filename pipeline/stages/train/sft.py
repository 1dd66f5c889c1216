"""Supervised training: cross-entropy on the assistant's tokens in the packed chats."""

import sys
from typing import TYPE_CHECKING, Any

from pipeline.config.answers import AnswerFormat
from pipeline.config.jobs import TrainingJobSettings
from pipeline.config.training import SftSettings
from pipeline.engine.planning.declarations import Task
from pipeline.errors import UserError
from pipeline.stages.planning.models import TOKENIZER_STAGES
from pipeline.stages.planning.training import training_stage
from pipeline.training.launch import main

if TYPE_CHECKING:
    from pipeline.data.batches import RowDataset


class SftJobSettings(TrainingJobSettings):
    sft: SftSettings


def _calibrate(task: Task[SftJobSettings]) -> None:
    """Fits the confidence of labels and JSON to how often the saved model is right on the validation chats."""
    from pipeline.data.chats.jobs import HELD_OUT, read_chats
    from pipeline.devices.finding import pick_device
    from pipeline.generation.prediction import calibrated
    from pipeline.models.folders import load_model, save_answer_format

    saved = load_model(task.out / "model")
    device = task.settings.device
    saved.model.to(pick_device("cpu" if device.startswith("jax:") else device))
    save_answer_format(task.out / "model", calibrated(saved, read_chats(task.input("chats") / HELD_OUT)))


def _training_rows(task: Task[SftJobSettings], answers: AnswerFormat | None) -> "RowDataset":
    from pipeline.data.augmented_chats import AugmentedChats
    from pipeline.data.batches import PackedChats
    from pipeline.data.chats.jobs import TRAINING, read_chats
    from pipeline.tokenization.base import load_tokenizer
    from pipeline.training.start_model import context_length

    settings = task.settings
    packed = PackedChats.of(task.input("chats"), "train")
    augment = settings.sft.augment
    if not (answers and answers.is_structured):
        if augment is True:
            raise UserError("sft.augment: needs answers that are labels or JSON, and these are free text")
        return packed
    if not (settings.model if augment == "auto" else augment):
        return packed
    chats = read_chats(task.input("chats") / TRAINING)
    tokenizer = load_tokenizer(task.input("tokenizer") if settings.model else task.model("parent"))
    return AugmentedChats(packed, chats, answers.kind, tokenizer, context_length(task), settings.seed)


def run(task: Task[SftJobSettings]) -> dict[str, Any]:
    # Snakemake imports this module to plan the run, so PyTorch is imported only here, when the job runs.
    from pipeline.data.batches import PackedChats
    from pipeline.training.objectives import CROSS_ENTROPY
    from pipeline.training.run import train_task
    from pipeline.training.start_model import answer_format

    answers = answer_format(task)
    validation = PackedChats.of(task.input("chats"), "val")
    manifest = train_task(task, _training_rows(task, answers), validation, CROSS_ENTROPY)
    if manifest and answers and answers.is_structured:  # Only the main process has a manifest.
        _calibrate(task)
    return manifest


STAGE = training_stage("sft", SftJobSettings, run, reads=TOKENIZER_STAGES)

if __name__ == "__main__":
    sys.exit(main(STAGE))  # Starts the job's processes, and calls `run` in each.
