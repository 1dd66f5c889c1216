"""Runs one training job: loads its model, resolves the `auto` settings, trains, and writes the results."""

from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pipeline.config.jobs import TrainingJobSettings
from pipeline.data.batches import RowDataset
from pipeline.devices.allocator import return_freed_memory
from pipeline.devices.distributed import Distributed
from pipeline.devices.runtime import Runtime
from pipeline.engine.planning.declarations import Task
from pipeline.errors import UserError
from pipeline.machine import host_memory
from pipeline.store.atomic import files_under, link, read_json_or_empty, write_json
from pipeline.store.runs import METRICS, find_run
from pipeline.tokenization.base import load_tokenizer
from pipeline.training import reporting
from pipeline.training.budget import resolve_settings
from pipeline.training.clock import Clock
from pipeline.training.continuing import resolve_continued
from pipeline.training.eos_check import eos_probability, warn_if_eos_is_unlikely
from pipeline.training.objectives import Objective, own_objective
from pipeline.training.plan.memory import check_room, explaining_out_of_memory
from pipeline.training.saving import save_weights
from pipeline.training.spec import ResolvedSettings, SupervisionFactory, TrainingSpec
from pipeline.training.start_model import answer_format, chat_style, load_parent
from pipeline.training.trainer import Trainer


def train_task(
    task: Task[TrainingJobSettings],
    rows: RowDataset,
    validation: RowDataset,
    objective: Objective,
    *,
    precision: str = "auto",
    supervision: SupervisionFactory | None = None,
) -> dict[str, Any]:
    """Trains on `rows`, writes the model to `task.out`, and returns the fields of the job's manifest.

    `objective` and `precision` are defaults, which the config overrides.
    """
    spec = _build_spec(task, rows, validation, objective, precision, supervision)
    settings = spec.settings
    work = task.work
    clock = None
    if settings.minutes:
        clock = Clock(60 * settings.minutes, work / "clock.json" if spec.distributed.is_main else None)
    tensorboard = task.store.parent / "tensorboard" / task.job.run / spec.stage if settings.tensorboard else None

    with explaining_out_of_memory(spec.stage, settings, settings.batch_size), clock or nullcontext():
        runtime, resolved = _resolve(spec, task.threads, work / "choices.json", clock)
        trainer = Trainer(spec, resolved, runtime)
        reporting.log_kernels(trainer, work / "kernels.json")
        reporting.log_start(trainer, clock)
        with explaining_out_of_memory(spec.stage, settings, trainer.micro_rows):
            trainer.train(work, clock, tensorboard)
        eos = eos_probability(trainer)
    if not spec.distributed.is_main:
        return {}

    del trainer.backend  # Merging adapters needs the memory that its activations hold.
    return_freed_memory()
    _write_results(trainer, task.out, work)
    reporting.log_end(trainer, clock)
    fields = reporting.manifest_fields(trainer)
    if eos is not None:
        warn_if_eos_is_unlikely(spec.stage, eos)
        fields["chance_to_end"] = eos
    return fields


def _build_spec(
    task: Task[TrainingJobSettings],
    rows: RowDataset,
    validation: RowDataset,
    objective: Objective,
    precision: str,
    supervision: SupervisionFactory | None,
) -> TrainingSpec:
    """Collects what the trainer needs. It joins the process group, and loads the parent model if there is one."""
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
        start = load_parent(task)
        model = start.model.settings
    tokenizer = start.tokenizer if start else load_tokenizer(task.input("tokenizer"))
    return TrainingSpec(
        stage=task.job.stage,
        settings=settings,
        model=model,
        tokenizer=tokenizer,
        train=rows,
        validation=validation,
        seed=job.seed,
        start=start,
        earlier=find_run(task.store, settings.continue_from) if settings.continue_from else None,
        chat=chat_style(task),
        answers=answer_format(task),
        datasets=job.datasets,
        fixed_keys=job.fixed_keys,
        free_batch=job.free_batch or job.global_batch == "auto",
        free_vocabulary=job.free_vocabulary,
        objective=objective,
        supervision=supervision,
        device=job.device,
        distributed=distributed,
        sharded=job.sharding == "fsdp",
    )


def _resolve(spec: TrainingSpec, threads: int, record: Path, clock: Clock | None) -> tuple[Runtime, ResolvedSettings]:
    """Resolves every `auto`. A resumed run reads back from `record` what its first attempt chose."""
    recorded = spec.distributed.broadcast(read_json_or_empty(record))
    precision = recorded.get("precision", spec.settings.precision)
    runtime = spec.backend.start(spec.device, precision, threads, spec.distributed)
    if spec.chat is None and not spec.free_batch and len(spec.train) < spec.rows:
        raise UserError(
            f"{spec.stage}: the corpus gives {len(spec.train):,} sequences of {spec.train.length} tokens, "
            f"too small for one batch of {spec.rows}. "
            f"Add text, or lower {spec.stage}.batch_size or {spec.stage}.seq_len."
        )
    if spec.start is None and spec.fixed_keys is None:  # The host builds a new model in float32.
        weight_bytes = 4 * spec.model.parameters(spec.tokenizer.vocab_size)
        check_room(spec.stage, "the model's weights", weight_bytes, host_memory(), "Use a smaller model.")
    if recorded:
        resolved = ResolvedSettings.read(recorded)
    elif spec.earlier:
        resolved = resolve_continued(spec, spec.earlier, runtime, clock, record.parent)
    else:
        resolved = resolve_settings(spec, runtime, clock)
    if spec.distributed.is_main:
        write_json(record, asdict(resolved))
    return runtime, resolved


def _write_results(trainer: Trainer, out: Path, work: Path) -> None:
    """The best weights become the stage's model. The metrics and the snapshots are linked from `work`."""
    spec = trainer.spec
    history = trainer.history
    metric = trainer.supervision.best_model_metric
    has_improved = history.best["step"] and history.best[metric.key] != history.records[0][metric.key]
    if spec.settings.must_improve and not has_improved:
        change = "rise" if metric.higher_is_better else "fall"
        raise UserError(
            f"{spec.stage}.must_improve: the {metric.title} did not {change}: "
            f"from {history.best[metric.key]:.4f} to {history.records[-1][metric.key]:.4f}"
        )
    save_weights(out / "model", spec, trainer.model, history.best_weights, history.best, whole=True)
    trainer.model.write_extras(out, history.best_weights)
    link(work / METRICS, out / METRICS)
    for name in spec.settings.snapshot_names:
        for file, path in files_under(work / name).items():
            link(path, out / name / file)
