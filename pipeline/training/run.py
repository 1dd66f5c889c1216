"""One training stage from start to end: resolve its course, run the loop, and save the models."""

import logging
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from pipeline.config.models import ModelSettings, model_settings
from pipeline.config.training import TrainSettings
from pipeline.data.batches import Batches, Rows, validation_batches
from pipeline.data.seeding import stream_seed
from pipeline.errors import UserError
from pipeline.models.base import LanguageModel, Role, build_model
from pipeline.models.folders import SavedModel, Training, save_model
from pipeline.runtime import Runtime, missing_compiler
from pipeline.store.atomic import files_under, link, read_note, write_json
from pipeline.tokenization.base import ChatStyle, Tokenizer
from pipeline.training.checkpoints import Checkpoints, History
from pipeline.training.course import Course, length_in_rows, plan_course
from pipeline.training.loop import Loop
from pipeline.training.memory import advising_on_memory, check_host_memory
from pipeline.training.progress import Progress, duration
from pipeline.training.rules import optimizer_rules
from pipeline.training.torch_backend import TorchBackend

log = logging.getLogger(__name__)

MANY_EPOCHS = 10
# A run repays a cold compilation from about this many FLOPs. A clock would make the choice, and so the bits, vary.
COMPILE_FROM_FLOPS = {"cpu": 2e13, "accelerator": 1e16}


@dataclass(frozen=True)
class Assignment:
    """What a stage asks to be trained."""

    stage: str
    settings: TrainSettings
    shape: dict[str, Any]
    """The model's keys. Empty means those of `start`."""
    start: SavedModel | None
    tokenizer: Tokenizer
    train: Rows
    validation: Rows
    seed: int
    chat: ChatStyle | None = None


@dataclass(frozen=True)
class Choices:
    """What a job resolves for itself. A resumed run reads them back instead of choosing again."""

    model: dict[str, Any]
    global_batch: int
    total_rows: int
    precision: str
    compile: bool


def _choose(job: Assignment, shape: ModelSettings, runtime: Runtime) -> Choices:
    vocab_size, length = job.tokenizer.vocab_size, job.train.length
    rows = length_in_rows(job.settings, job.train, shape.parameters(vocab_size), chats=job.chat is not None)
    flops = shape.flops_per_token(vocab_size, length) * rows * length
    repays = flops >= COMPILE_FROM_FLOPS["cpu" if runtime.device.type == "cpu" else "accelerator"]
    return Choices(shape.dump(without={"size"}), job.settings.rows, rows, runtime.precision, repays)


def _announce(job: Assignment, course: Course, batches: Batches, runtime: Runtime, facts: dict[str, Any]) -> None:
    how = f"{runtime.device} in {runtime.precision}{', compiled' if facts['compiled'] else ''}"
    threads = f", {runtime.threads} threads" if runtime.device.type == "cpu" else ""
    log.info(f"{facts['parameters']:,} parameters on {how}{threads}")
    expected = facts["flops"] / (runtime.matrix_rate() * (0.55 if runtime.device.type == "cpu" else 0.25))
    log.info(
        f"{course.steps:,} steps of {batches.size} × {job.train.length} tokens: {facts['tokens']:,} tokens, "
        f"{facts['epochs']:.3g} epochs over the data. Expected time: about {duration(max(1, expected))}"
    )
    whole = course.eval_rows == len(job.validation)
    extent = (
        "the whole set"
        if whole
        else f"{course.eval_rows * job.train.length:,} of {len(job.validation) * job.train.length:,} tokens"
    )
    log.info(f"validating every {course.eval_every:,} steps on {extent}")
    if facts["epochs"] > MANY_EPOCHS:
        log.warning(
            f"Warning: {facts['epochs']:.0f} epochs over the same data will memorise it. Add data, or shorten the run."
        )


def _model(job: Assignment, shape: ModelSettings) -> LanguageModel:
    torch.manual_seed(stream_seed(job.seed, "initial weights"))
    model = job.start.model if job.start else build_model(shape, job.tokenizer)
    model.grad_checkpoint = job.settings.grad_checkpoint
    return model


def train(job: Assignment, device: str, threads: int, out: Path, work: Path) -> dict[str, Any]:
    """Fills `out`, and returns what the manifest records. `work` holds what a second attempt needs."""
    stage, settings, length = job.stage, job.settings, job.train.length
    recorded = read_note(work / "choices.json")
    runtime = Runtime.start(device, recorded.get("precision", settings.precision), threads)
    if job.chat is None and len(job.train) < settings.rows:
        raise UserError(
            f"{stage}: the corpus gives {len(job.train):,} rows of {length} tokens, too small for one batch of {settings.rows}. "
            f"Add text, or lower {stage}.batch_size or {stage}.seq_len."
        )
    shape = job.start.model.settings if job.start else model_settings(job.shape)
    choices = Choices(**recorded) if recorded else _choose(job, shape, runtime)
    write_json(work / "choices.json", asdict(choices))
    shape = model_settings(choices.model)
    if runtime.device.type == "cpu":
        check_host_memory(stage, settings, shape, shape.parameters(job.tokenizer.vocab_size), length)
    compiled = choices.compile if settings.compile == "auto" else settings.compile
    if compiled and (lacking := missing_compiler(runtime.device)):
        log.info("torch.compile lacks %s here, so training runs eagerly, which is slower", lacking)
        compiled = False

    batches = Batches(job.train, choices.global_batch, job.seed, choices.total_rows)
    rules = optimizer_rules(settings, shape.width, batches.size * length, fresh=job.start is None)
    course = plan_course(
        stage, settings, math.ceil(choices.total_rows / batches.size), rules[Role.HIDDEN].lr, job.validation
    )
    tokens = batches.tokens(course.steps)
    with advising_on_memory(stage, settings):
        model = _model(job, shape)
        facts = {
            "device": str(runtime.device),
            "precision": runtime.precision,
            "compiled": compiled,
            "threads": runtime.threads,
            "parameters": sum(weight.numel() for weight in model.parameters()),
            "steps": course.steps,
            "tokens": tokens,
            "epochs": round(batches.epoch(course.steps), 4),
            "flops": shape.flops_per_token(job.tokenizer.vocab_size, length) * tokens,
        }
        _announce(job, course, batches, runtime, facts)
        backend = TorchBackend(
            model,
            rules,
            runtime,
            micro_rows=settings.batch_size,
            grad_clip=settings.grad_clip,
            seed=job.seed,
            compiled=compiled,
        )

        def save(folder: Path, weights: dict[str, torch.Tensor], record: dict[str, Any]) -> None:
            window = job.start.training.seq_len if job.start and job.chat else length
            training = Training(stage, record["step"], record["tokens"], record["val_loss"], window, job.chat)
            save_model(folder, model, weights, job.tokenizer, training)

        def snapshot(record: dict[str, Any]) -> None:
            for name in course.snapshots[record["step"]]:
                save(work / name, backend.weights(), record)

        progress = Progress(work / "metrics.jsonl", stage, course.steps, tokens)
        history = Loop(
            course,
            backend,
            batches,
            lambda: validation_batches(job.validation, course.eval_rows, settings.batch_size),
            Checkpoints(work / "checkpoints"),
            progress,
            snapshot,
        ).run()

    save(out / "model", history.best_weights, history.best)
    link(progress.path, out / "metrics.jsonl")
    for name in (name for names in course.snapshots.values() for name in names):
        for file, path in files_under(work / name).items():
            link(path, out / name / file)
    resolved = asdict(choices) | {
        "seq_len": length,
        "eval_every": course.eval_every,
        "eval_tokens": course.eval_rows * length,
    }
    resolved |= {
        "schedule": asdict(course.schedule),
        "optimizer": {role.value: asdict(rule) for role, rule in rules.items()},
    }
    return facts | _conclude(stage, history) | {"peak_memory_bytes": runtime.peak_memory(), "resolved": resolved}


def _conclude(stage: str, history: History) -> dict[str, Any]:
    best = history.best
    if best["step"] == 0:
        log.warning(
            f"Warning: training never beat step 0 in validation loss, so the saved model is the one it started from. "
            f"Lower {stage}.lr, train for longer, or check the data."
        )
    log.info(
        f"finished in {duration(history.seconds)}. Best validation loss {best['val_loss']:.4f}, at step {best['step']:,}"
    )
    return {"seconds": round(history.seconds, 2), "best_step": best["step"], "best_val_loss": best["val_loss"]}
