"""Supervised training: cross-entropy on the assistant's tokens in the packed chats."""

import sys
from typing import TYPE_CHECKING, Any

from pipeline.config.answers import AnswerFormat, AnswerKind
from pipeline.config.jobs import TrainingJobSettings
from pipeline.config.training import SftSettings
from pipeline.engine.planning.declarations import Task
from pipeline.errors import UserError
from pipeline.stages.planning.models import TOKENIZER_STAGES
from pipeline.stages.planning.training import training_stage
from pipeline.training.launch import main

if TYPE_CHECKING:
    from pipeline.data.augmentation.chats import Augmentation
    from pipeline.data.batches import PackedChats, RowDataset
    from pipeline.training.objectives import Objective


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


def _is_augmented(task: Task[SftJobSettings], answers: AnswerFormat | None) -> bool:
    augment = task.settings.sft.augment
    is_structured = bool(answers and answers.is_structured)
    if augment is True and not is_structured:
        raise UserError("sft.augment: needs answers that are labels or JSON, and these are free text")
    return is_structured and (task.settings.model is not None if augment == "auto" else augment)


def _augmented(task: Task[SftJobSettings], packed: "PackedChats", kind: AnswerKind) -> "tuple[RowDataset, Objective]":
    """A new model also gets targets that a trained one doesn't need: a teacher's probabilities, or tags."""
    from pipeline.data.augmentation.chats import AugmentedChats, examples_of
    from pipeline.data.augmentation.extraction import SwappedValues, TaggedValues
    from pipeline.data.augmentation.labels import TEMPERATURE, TaughtLabels, label_augmentation
    from pipeline.data.chats.jobs import HELD_OUT, TRAINING, read_chats
    from pipeline.tokenization.base import load_tokenizer
    from pipeline.training.objectives import CROSS_ENTROPY, distillation
    from pipeline.training.start_model import context_length

    is_new = task.settings.model is not None
    tokenizer = load_tokenizer(task.input("tokenizer") if is_new else task.model("parent"))
    chats = read_chats(task.input("chats") / TRAINING)
    examples = examples_of(chats)
    if not examples:
        return packed, CROSS_ENTROPY
    augmentation: Augmentation[Any]
    if kind == "label":
        validation = examples_of(read_chats(task.input("chats") / HELD_OUT))
        augmentation = label_augmentation(examples, validation, tokenizer if is_new else None)
    else:
        augmentation = TaggedValues(examples, tokenizer) if is_new else SwappedValues(examples)
    rows = AugmentedChats(packed, chats, augmentation, tokenizer, context_length(task), task.settings.seed)
    return rows, distillation(TEMPERATURE) if isinstance(augmentation, TaughtLabels) else CROSS_ENTROPY


def run(task: Task[SftJobSettings]) -> dict[str, Any]:
    # Snakemake imports this module to plan the run, so PyTorch is imported only here, when the job runs.
    from pipeline.data.batches import PackedChats
    from pipeline.training.objectives import CROSS_ENTROPY
    from pipeline.training.run import train_task
    from pipeline.training.start_model import answer_format

    answers = answer_format(task)
    packed = PackedChats.of(task.input("chats"), "train")
    is_augmented = _is_augmented(task, answers)
    rows, objective = _augmented(task, packed, answers.kind) if answers and is_augmented else (packed, CROSS_ENTROPY)
    manifest = train_task(task, rows, PackedChats.of(task.input("chats"), "val"), objective)
    if manifest and answers and answers.is_structured:  # Only the main process has a manifest.
        _calibrate(task)
    return manifest


STAGE = training_stage("sft", SftJobSettings, run, reads=TOKENIZER_STAGES)

if __name__ == "__main__":
    sys.exit(main(STAGE))  # Starts the job's processes, and calls `run` in each.
