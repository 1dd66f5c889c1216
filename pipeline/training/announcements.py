"""What a run says of itself, in the terminal and in its manifest. None of it can change the model."""

import json
import logging
from dataclasses import asdict
from typing import Any

from pipeline.config.families import model_settings
from pipeline.config.keys import split_values
from pipeline.devices.runtime import Runtime
from pipeline.training.checkpoints import History
from pipeline.training.plan.assembly import Assembly
from pipeline.training.plan.spec import Choices, TrainingSpec
from pipeline.training.progress import duration

KEYED = False

log = logging.getLogger(__name__)

MANY_EPOCHS = 10


def announce_choices(spec: TrainingSpec, choices: Choices) -> None:
    """As lines to paste into a config."""
    rows = choices.global_batch // spec.distributed.world_size
    micro = min(rows, spec.settings.batch_size)
    batch = f"batch_size: {micro}, grad_accum: {rows // micro}" if rows % micro == 0 else f"batch_size: {rows}"
    lines = [
        f"for {spec.settings.minutes:g} minutes on this machine it chose the following. To repeat it anywhere, use:"
    ]
    if spec.fixed_keys is not None:
        shape = split_values(model_settings(choices.model))[0]
        lines.append("  model: {" + ", ".join(f"{key}: {json.dumps(value)}" for key, value in shape.items()) + "}")
    steps = choices.total_rows // choices.global_batch
    lines.append(f"  {spec.stage}: {{steps: {steps}, seq_len: {spec.train.length}, {batch}}}")
    log.info("\n".join(lines))


def _flops(spec: TrainingSpec, run: Assembly) -> float:
    per_token = run.shape.flops_per_token(spec.tokenizer.vocab_size, spec.train.length)
    return per_token * run.batches.tokens(run.schedule.steps) * spec.backend.relative_work


def announce_start(spec: TrainingSpec, run: Assembly, runtime: Runtime, *, compiled: bool) -> None:
    """All processes call this together."""
    schedule = run.schedule
    length = spec.train.length
    sizes = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in run.model.parameter_counts().items())
    threads = f", {runtime.threads} thread{'s' * (runtime.threads > 1)}" if runtime.on_cpu else ""
    world_size = spec.distributed.world_size
    processes = f", in each of {world_size} processes" if world_size > 1 else ""
    log.info(f"{sizes} on {runtime.name} in {runtime.precision}{', compiled' * compiled}{threads}{processes}")

    minutes = spec.settings.minutes
    seconds = 60 * minutes if minutes else _flops(spec, run) / runtime.training_rate()
    epochs = run.batches.epoch(schedule.steps)
    log.info(
        f"{schedule.steps:,} steps of {run.batches.size * spec.train.span} × {length} tokens: "
        f"{run.batches.tokens(schedule.steps):,} tokens, {epochs:.3g} epochs over the data. "
        f"Expected time: about {duration(max(1, seconds))}"
    )
    capped = f"{schedule.eval_rows * length:,} of {len(spec.validation) * length:,} tokens"
    extent = "the whole set" if schedule.eval_rows == len(spec.validation) else capped
    log.info(f"validating every {schedule.eval_every:,} steps on {extent}")
    if schedule.lr_scale.warmup >= schedule.steps:
        log.warning(f"Warning: {spec.stage}.warmup covers all {schedule.steps} steps, so the rate only rises.")
    elif spec.settings.warmup not in ("auto", schedule.lr_scale.warmup):
        log.warning(
            f"Warning: {spec.stage}.warmup: {spec.settings.warmup} steps would reach into the decay of so short a "
            f"run, so it takes {schedule.lr_scale.warmup}."
        )
    if epochs > MANY_EPOCHS:
        log.warning(f"Warning: {epochs:.0f} epochs over the same data will memorise it. Add data, or shorten the run.")


def announce_end(stage: str, history: History) -> None:
    step = history.best["step"]
    if step == 0:
        log.warning(
            "Warning: training never beat step 0 in validation loss, so the saved model is the one it started from. "
            f"Lower {stage}.lr, train for longer, or check the data."
        )
    loss = history.best["val_loss"]
    log.info(f"finished in {duration(history.seconds)}. Best validation loss {loss:.4f}, at step {step:,}")


def manifest_fields(
    spec: TrainingSpec, choices: Choices, run: Assembly, runtime: Runtime, history: History, *, compiled: bool
) -> dict[str, Any]:
    schedule = run.schedule
    return {
        "device": runtime.name,
        "precision": runtime.precision,
        "threads": runtime.threads,
        "processes": spec.distributed.world_size,
        "sharding": "fsdp" if spec.sharded else "ddp",
        "compiled": compiled,
        **run.model.parameter_counts(),
        "steps": schedule.steps,
        "tokens": run.batches.tokens(schedule.steps),
        "epochs": round(run.batches.epoch(schedule.steps), 4),
        "flops": _flops(spec, run),
        "seconds": round(history.seconds, 2),
        "best_step": history.best["step"],
        "best_val_loss": history.best["val_loss"],
        "peak_memory_bytes": runtime.peak_memory(),
        "resolved": {
            **asdict(choices),
            **asdict(run.shortcuts),
            "seq_len": spec.train.length,
            "schedule": asdict(schedule.lr_scale),
            "eval_every": schedule.eval_every,
            "eval_tokens": schedule.eval_rows * spec.train.length,
            "optimizer": {role.value: rule.describe() for role, rule in run.rules.items()},
        },
    }
