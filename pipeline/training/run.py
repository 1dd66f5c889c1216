"""One training stage from start to end: settle its choices, run the loop, and save the models."""

import logging
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipeline.data.batches import validation_batches
from pipeline.devices.runtime import Runtime
from pipeline.errors import UserError
from pipeline.models.abilities import Calibrating
from pipeline.models.folders import Training, save_model
from pipeline.models.provenance import Lineage
from pipeline.store.atomic import files_under, link, read_note, write_json
from pipeline.store.runs import METRICS
from pipeline.training import announcements
from pipeline.training.checkpoints import Checkpoints, History
from pipeline.training.clock import Clock
from pipeline.training.endings import chance_to_end, warn_of_endless_answers
from pipeline.training.loop import Loop
from pipeline.training.manifest import manifest_fields
from pipeline.training.plan.assembly import Assembly
from pipeline.training.plan.budget import choose
from pipeline.training.plan.continuing import RunNote, continued_choices
from pipeline.training.plan.memory import advising_on_memory, check_room, host_memory
from pipeline.training.plan.spec import Choices, TrainingSpec
from pipeline.training.progress import NullProgress, Progress

log = logging.getLogger(__name__)

CALIBRATION_ROWS = 32


def _settle(spec: TrainingSpec, threads: int, record: Path, clock: Clock | None) -> tuple[Runtime, Choices]:
    recorded = spec.distributed.broadcast(read_note(record))
    precision = recorded.get("precision", spec.settings.precision)
    runtime = spec.backend.start(spec.device, precision, threads, spec.distributed)
    if spec.chat is None and not spec.free_batch and len(spec.train) < spec.rows:
        raise UserError(
            f"{spec.stage}: the corpus gives {len(spec.train):,} rows of {spec.train.length} tokens, too small for one "
            f"batch of {spec.rows}. Add text, or lower {spec.stage}.batch_size or {spec.stage}.seq_len."
        )
    if spec.start is None and spec.fixed_keys is None:  # The host builds a new model in float32.
        weight_bytes = 4 * spec.model.parameters(spec.tokenizer.vocab_size)
        check_room(spec.stage, "the model's weights", weight_bytes, host_memory(), "Use a smaller model.")
    if recorded:
        choices = Choices.read(recorded)
    elif spec.earlier:
        choices = continued_choices(spec, spec.earlier, runtime, clock, record.parent)
    else:
        choices = choose(spec, runtime, clock)
    if spec.distributed.is_main:
        write_json(record, asdict(choices))
    return runtime, choices


def _announce_fitting(run: Assembly) -> None:
    if run.fitted != run.asked:
        rows = f"{run.micro_rows} row{'s' * (run.micro_rows > 1)}"
        checkpointing = ", with gradient checkpointing" if run.fitted.grad_checkpoint else ""
        log.info(f"to fit the memory, a step runs {rows} at a time{checkpointing}. The global batch stays the same.")


def _save(
    spec: TrainingSpec, run: Assembly, folder: Path, weights: dict[str, Tensor], record: dict[str, Any], *, whole: bool
) -> None:
    window = spec.start.training.seq_len if spec.start and spec.chat else spec.train.length
    precision: str = spec.settings.save_precision
    if precision == "start":
        precision = spec.start.training.precision if spec.start else "fp32"
    lineage = (spec.start.training.lineage if spec.start else Lineage()).trained_on(spec.datasets)
    training = Training(
        spec.stage, record["step"], record["tokens"], record.get("val_loss"), window, spec.chat, precision, lineage
    )
    settings = run.model.settings
    if isinstance(run.model, Calibrating) and not spec.supervision:  # Else it has no rows, and stays as it came.
        batches = validation_batches(spec.validation, min(len(spec.validation), CALIBRATION_ROWS), 1)
        rows = ((torch.from_numpy(batch.inputs), torch.from_numpy(batch.targets)) for batch in batches)
        settings = run.model.calibrated(weights, rows)
    save_model(folder, run.model, weights, spec.tokenizer, training, settings, whole=whole)


def _loop(
    spec: TrainingSpec, run: Assembly, runtime: Runtime, work: Path, events: Path | None, clock: Clock | None
) -> Loop:
    schedule = run.schedule

    def snapshot(names: list[str], record: dict[str, Any]) -> None:
        weights = run.backend.weights()
        if spec.distributed.is_main:
            for name in names:
                _save(spec, run, work / name, weights, record, whole=False)

    progress = Progress(work / METRICS, events) if spec.distributed.is_main else NullProgress()
    return Loop(
        schedule=schedule,
        distributed=spec.distributed,
        backend=run.backend,
        batches=run.batches,
        supervision=run.supervision,
        validation=lambda: validation_batches(spec.validation, schedule.eval_rows, run.micro_rows, run.batches.share),
        checkpoints=Checkpoints(work / "checkpoints", spec.distributed, lambda: asdict(RunNote.of(run))),
        progress=progress,
        begin=run.begin,
        snapshot=snapshot,
        clock=clock,
        precision=runtime.precision,
    )


def _write_results(spec: TrainingSpec, run: Assembly, history: History, out: Path, work: Path) -> None:
    criterion = run.supervision.criterion
    has_improved = history.best["step"] and history.best[criterion.key] != history.records[0][criterion.key]
    if spec.settings.must_improve and not has_improved:
        change = "rise" if criterion.higher_is_better else "fall"
        raise UserError(
            f"{spec.stage}.must_improve: the {criterion.title} did not {change}: "
            f"from {history.best[criterion.key]:.4f} to {history.records[-1][criterion.key]:.4f}"
        )
    _save(spec, run, out / "model", history.best_weights, history.best, whole=True)
    run.model.write_extras(out, history.best_weights)
    link(work / METRICS, out / METRICS)
    for name in spec.settings.snapshot_names:
        for file, path in files_under(work / name).items():
            link(path, out / name / file)


def train(spec: TrainingSpec, threads: int, out: Path, work: Path, events: Path | None = None) -> dict[str, Any]:
    """Fills `out`, and returns what the manifest records. `work` holds what a second attempt needs."""
    clock = None
    if spec.settings.minutes:
        clock = Clock(60 * spec.settings.minutes, work / "clock.json" if spec.distributed.is_main else None)
    with advising_on_memory(spec.stage, spec.settings, spec.settings.batch_size), clock or nullcontext():
        runtime, choices = _settle(spec, threads, work / "choices.json", clock)
        run = Assembly(spec, choices, runtime)
        announcements.announce_kernels(spec, run, work / "kernels.json")
        _announce_fitting(run)
        announcements.announce_start(spec, run, runtime, clock)
        loop = _loop(spec, run, runtime, work, events, clock)
        with advising_on_memory(spec.stage, spec.settings, run.micro_rows):
            history = loop.run()
        ending = chance_to_end(spec, loop, history)
    if not spec.distributed.is_main:
        return {}
    _write_results(spec, run, history, out, work)
    announcements.announce_end(spec, choices, run, history, clock)
    fields = manifest_fields(spec, choices, run, runtime, history)
    if ending is None:
        return fields
    warn_of_endless_answers(spec.stage, ending)
    return fields | {"chance_to_end": ending}
