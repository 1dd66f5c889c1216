"""From the task of a training stage to a run."""

import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from pipeline.config.families import LORA_MODULE
from pipeline.config.jobs import TrainingJobSettings
from pipeline.config.training import LoraSettings, TrainSettings
from pipeline.data.batches import Rows
from pipeline.data.seeding import stream_seed
from pipeline.devices.distributed import Distributed
from pipeline.errors import UserError
from pipeline.models.folders import SavedModel, load_model
from pipeline.store.runs import find_run
from pipeline.tokenization.base import ChatStyle, Tokenizer, load_tokenizer
from pipeline.training.objectives import CROSS_ENTROPY, Objective, own_objective
from pipeline.training.plan.spec import Supervising, TrainingSpec
from pipeline.training.run import train
from pipeline.workflow.declarations import Task


def load_start(
    folder: Path,
    changes: Mapping[str, Any],
    settings: TrainSettings,
    seed: int = 0,
    base: str | None = None,
    *,
    chats: bool = False,
    added_words: Sequence[int] = (),
) -> SavedModel:
    """With new adapters under LoRA, which name `base` as their base, and train the rows of the `added_words`."""
    if isinstance(settings.lora, LoraSettings):
        lora = importlib.import_module(LORA_MODULE)
        seed = stream_seed(seed, "adapters")
        return lora.load_with_lora(folder, changes, settings.lora, seed, base, chats=chats, added_words=added_words)
    start = load_model(folder, changes, to_train=True)
    if chats:
        start.model.prepare_for_chats(start.tokenizer)
        start.model.prepare_words(start.tokenizer, added_words)
    return start


def _added_words(task: Task[TrainingJobSettings]) -> list[int]:
    """The tokenizer's added tokens that the job trains on. Many models come with hundreds that no chat holds."""
    added = list(load_tokenizer(task.model("parent")).added_words)
    if not added or task.job.stage == "pretrain":
        return added
    found: set[int] = set()
    for path in (path for name in task.job.inputs for path in task.input(name).glob("train*.safetensors")):
        rows = load_file(path)
        found.update(np.intersect1d(added, np.union1d(rows["inputs"], rows["targets"])).tolist())
    return sorted(found)


def load_parent(task: Task[TrainingJobSettings], *, chats: bool) -> SavedModel:
    """The model that a job starts from, ready to train."""
    job = task.settings
    added = _added_words(task) if job.training.lora or chats else []
    folder = task.model("parent")
    return load_start(folder, job.model_changes, job.training, job.seed, job.base, chats=chats, added_words=added)


def train_task(
    task: Task[TrainingJobSettings],
    rows: Rows,
    validation: Rows,
    *,
    tokenizer: Tokenizer | None = None,
    chat: ChatStyle | None = None,
    objective: Objective = CROSS_ENTROPY,
    precision: str = "auto",
    supervision: Supervising | None = None,
) -> dict[str, Any]:
    """`tokenizer` is for a new model. `objective` and `precision` hold where the settings name none."""
    job = task.settings
    settings = job.training
    if settings.precision == "auto":
        settings = settings.model_copy(update={"precision": precision})
    if settings.objective:
        objective = own_objective(settings.objective, has_reference=objective.has_reference)
    distributed = Distributed.join()
    if distributed.world_size != (planned := job.processes * job.nodes):
        raise UserError(f"this job's batch is for {planned} processes, and {distributed.world_size} were started")
    start = None
    model = job.model
    if model is None:
        teaches_chats = chat is not None and not objective.has_reference
        start = load_parent(task, chats=teaches_chats)
        model = start.model.settings
        tokenizer = start.tokenizer
    assert tokenizer, "a new model needs a tokenizer"
    spec = TrainingSpec(
        stage=task.job.stage,
        settings=settings,
        model=model,
        tokenizer=tokenizer,
        train=rows,
        validation=validation,
        seed=job.seed,
        start=start,
        earlier=find_run(task.store, settings.continue_from) if settings.continue_from else None,
        chat=chat,
        datasets=job.datasets,
        fixed_keys=job.fixed_keys,
        free_batch=job.global_batch == "auto",
        free_vocabulary=job.free_vocabulary,
        objective=objective,
        supervision=supervision,
        device=job.device,
        distributed=distributed,
        sharded=job.sharding == "fsdp",
    )
    events = task.store.parent / "tensorboard" / task.job.run / task.job.stage if settings.tensorboard else None
    return train(spec, task.threads, task.out, task.work, events)
