"""Makes a model folder from the last checkpoint of an unfinished run, so that `snakelm.load` can open it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

from pipeline.config.families import saved_settings
from pipeline.config.jobs import TrainingJobSettings
from pipeline.config.model import ModelSettings
from pipeline.engine.planning.declarations import Pipeline, Task
from pipeline.models.base import build_model
from pipeline.models.folders import TrainingInfo, naming_damage, save_model
from pipeline.store.atomic import read_json
from pipeline.store.runs import StoredRun
from pipeline.tokenization.base import load_tokenizer
from pipeline.training.checkpoints import read_checkpoint
from pipeline.training.start_model import chat_style, load_parent

KEYED = False


def _write_checkpoint(run: StoredRun, task: Task[TrainingJobSettings], shape: ModelSettings, folder: Path) -> None:
    job = task.settings
    history, state = read_checkpoint(run.entry.checkpoints[-1])
    chat = chat_style(task)
    if job.model:
        tokenizer = load_tokenizer(task.input("tokenizer"))
        model = build_model(shape, tokenizer)
    else:
        start = load_parent(task)
        model = start.model
        tokenizer = start.tokenizer
    length = job.training.seq_len
    window = length if chat is None and isinstance(length, int) else start.training.seq_len
    weights = {name.removeprefix("model/"): tensor for name, tensor in state.items() if name.startswith("model/")}
    training = TrainingInfo(run.job.stage, history.step, history.records[-1]["tokens"], None, window, chat)
    save_model(folder, model, weights, tokenizer, training)


@contextmanager
def checkpoint_folder(run: StoredRun, pipeline: Pipeline) -> Iterator[Path]:
    """Yields a temporary model folder."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, run.id)
        with naming_damage(run.entry.work):
            shape = read_json(run.entry.work / "choices.json")["model"]
            model = saved_settings(shape, run.entry.work)  # Before any code that the run names is imported.
            settings = pipeline.stages[run.job.stage].settings.model_validate(
                pipeline.upgrade_settings(run.job, run.job)
            )
            task = Task(run.job, settings, run.entry.folder.parents[1], run.entry.out, run.entry.work, 1)
            _write_checkpoint(run, cast(Task[TrainingJobSettings], task), model, folder)
        yield folder
