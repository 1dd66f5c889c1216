"""One training stage from start to end: settle its choices, run the loop, and save the models."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipeline.data.batches import validation_batches
from pipeline.errors import UserError
from pipeline.models.folders import Training, save_model
from pipeline.runtime import Runtime, missing_compiler
from pipeline.store.atomic import files_under, link, read_note, write_json
from pipeline.training.assembly import Assembly, Assignment, Choices
from pipeline.training.checkpoints import Checkpoints, History
from pipeline.training.choosing import choose, expected_rate, wants_compiling
from pipeline.training.course import check_warmup
from pipeline.training.loop import Loop
from pipeline.training.memory import advising_on_memory, check_host_memory
from pipeline.training.progress import Progress, Silence, duration

log = logging.getLogger(__name__)

MANY_EPOCHS = 10
CALIBRATION_ROWS = 32


def _announce(job: Assignment, run: Assembly, runtime: Runtime, *, compiled: bool) -> dict[str, Any]:
    """Say what is about to happen, and return it for the manifest."""
    course, batches, length = run.course, run.batches, job.train.length
    counts = run.model.parameter_counts()
    tokens, epochs = batches.tokens(course.steps), batches.epoch(course.steps)
    flops = run.shape.flops_per_token(job.tokenizer.vocab_size, length) * tokens
    threads = f", {runtime.threads} thread{'s' * (runtime.threads > 1)}" if runtime.on_cpu else ""
    sizes = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items())
    team = f", in each of {job.team.size} processes" if job.team.size > 1 else ""
    log.info(f"{sizes} on {runtime.name} in {runtime.precision}{', compiled' * compiled}{threads}{team}")
    expected = (
        60 * job.settings.minutes
        if job.settings.minutes
        else flops * job.backend.relative_work / expected_rate(runtime)
    )
    log.info(
        f"{course.steps:,} steps of {batches.size * job.train.span} × {length} tokens: {tokens:,} tokens, "
        f"{epochs:.3g} epochs over the data. Expected time: about {duration(max(1, expected))}"
    )
    capped = f"{course.eval_rows * length:,} of {len(job.validation) * length:,} tokens"
    extent = "the whole set" if course.eval_rows == len(job.validation) else capped
    log.info(f"validating every {course.eval_every:,} steps on {extent}")
    if epochs > MANY_EPOCHS:
        log.warning(f"Warning: {epochs:.0f} epochs over the same data will memorise it. Add data, or shorten the run.")
    machine = {"device": runtime.name, "precision": runtime.precision, "threads": runtime.threads}
    machine |= {"processes": job.team.size, "sharding": "fsdp" if job.sharded else "ddp"}
    work = {**counts, "steps": course.steps, "tokens": tokens, "epochs": round(epochs, 4)}
    return machine | {"compiled": compiled, **work, "flops": flops * job.backend.relative_work}


def _settle(job: Assignment, threads: int, record: Path) -> tuple[Runtime, Choices]:
    stage, settings, recorded = job.stage, job.settings, job.team.decide(read_note(record))
    runtime = job.backend.start(job.device, recorded.get("precision", settings.precision), threads, job.team)
    if job.chat is None and not job.free_batch and len(job.train) < job.rows:
        raise UserError(
            f"{stage}: the corpus gives {len(job.train):,} rows of {job.train.length} tokens, too small for one batch "
            f"of {job.rows}. Add text, or lower {stage}.batch_size or {stage}.seq_len."
        )
    if runtime.on_cpu and not job.sharded:
        shape = job.model_settings
        check_host_memory(stage, settings, shape, shape.parameters(job.tokenizer.vocab_size), job.train.length)
    choices = Choices(**recorded) if recorded else choose(job, runtime)
    if job.team.leads:
        write_json(record, asdict(choices))
    return runtime, choices


def _conclude(job: Assignment, history: History) -> dict[str, Any]:
    stage = job.stage
    step, loss = history.best["step"], history.best["val_loss"]
    if step == 0 and job.settings.must_improve:
        last = history.records[-1]["val_loss"]
        raise UserError(f"{stage}.must_improve: the validation loss did not fall: from {loss:.4f} to {last:.4f}")
    if step == 0:
        log.warning(
            "Warning: training never beat step 0 in validation loss, so the saved model is the one it started from. "
            f"Lower {stage}.lr, train for longer, or check the data."
        )
    log.info(f"finished in {duration(history.seconds)}. Best validation loss {loss:.4f}, at step {step:,}")
    return {"seconds": round(history.seconds, 2), "best_step": step, "best_val_loss": loss}


def train(job: Assignment, threads: int, out: Path, work: Path, events: Path | None = None) -> dict[str, Any]:
    """Fills `out`, and returns what the manifest records. `work` holds what a second attempt needs."""
    length = job.train.length
    with advising_on_memory(job.stage, job.settings):
        runtime, choices = _settle(job, threads, work / "choices.json")
        compiled = wants_compiling(job, choices) and job.backend.compiles
        if compiled and (lacking := missing_compiler(runtime.device)):
            log.info("torch.compile lacks %s here, so training runs eagerly", lacking)
            compiled = False
        run = Assembly(job, choices, runtime, compiled=compiled)
        check_warmup(job.stage, job.settings, run.course.steps)
        course, facts = run.course, _announce(job, run, runtime, compiled=compiled)

        def save(folder: Path, weights: dict[str, Tensor], record: dict[str, Any]) -> None:
            window = job.start.training.seq_len if job.start and job.chat else length
            training = Training(job.stage, record["step"], record["tokens"], record["val_loss"], window, job.chat)
            batches = validation_batches(job.validation, min(len(job.validation), CALIBRATION_ROWS), 1)
            rows = ((torch.from_numpy(batch.inputs), torch.from_numpy(batch.targets)) for batch in batches)
            save_model(folder, run.model, weights, job.tokenizer, training, run.model.calibrated(weights, rows))

        def snapshot(record: dict[str, Any]) -> None:
            weights = run.backend.weights()
            for name in course.snapshots[record["step"]] if job.team.leads else ():
                save(work / name, weights, record)

        metrics = work / "metrics.jsonl"
        progress = Progress(metrics, job.stage, course.steps, facts["tokens"], events) if job.team.leads else Silence()
        history = Loop(
            course=course,
            team=job.team,
            backend=run.backend,
            batches=run.batches,
            validation=lambda: validation_batches(job.validation, course.eval_rows, run.micro_rows),
            checkpoints=Checkpoints(work / "checkpoints", job.team),
            progress=progress,
            begin=run.begin,
            snapshot=snapshot,
        ).run()

    if not job.team.leads:
        return {}
    facts |= _conclude(job, history)
    save(out / "model", history.best_weights, history.best)
    run.model.write_extras(out, history.best_weights)
    link(metrics, out / "metrics.jsonl")
    for name in (name for names in course.snapshots.values() for name in names):
        for file, path in files_under(work / name).items():
            link(path, out / name / file)
    resolved = asdict(choices) | asdict(run.shortcuts) | {"seq_len": length, "schedule": asdict(course.schedule)}
    resolved |= {"eval_every": course.eval_every, "eval_tokens": course.eval_rows * length}
    resolved["optimizer"] = {role.value: rule.describe() for role, rule in run.rules.items()}
    return facts | {"peak_memory_bytes": runtime.peak_memory(), "resolved": resolved}
