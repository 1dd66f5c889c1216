"""The lines that a training run logs at its start and end, and its manifest. None of this can change the model."""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pipeline.config.families import model_settings
from pipeline.config.keys import split_values
from pipeline.engine.terminal import duration
from pipeline.models.base import Role
from pipeline.store.atomic import read_json_or_empty, write_json
from pipeline.training.clock import Clock
from pipeline.training.trainer import Trainer

KEYED = False

log = logging.getLogger(__name__)

MANY_EPOCHS = 10
MUCH_WORSE = 0.05
LORA_WORK = 2 / 3  # Frozen weights need no gradient.
MATMUL_TIMES = {"float": 1.0, "int16": 0.7, "int8": 0.6}


def log_kernels(trainer: Trainer, record: Path) -> None:
    """Says why the native step or the compiler isn't used. The file `record` tells a resumed run what this one used."""
    spec = trainer.spec
    kernels = trainer.kernels
    if not kernels.instructions and (spec.settings.kernels == "native" or spec.settings.matmul.startswith("int")):
        key = "kernels" if spec.settings.kernels == "native" else "matmul"
        obstacle = kernels.obstacle or "the device is no CPU"
        log.warning(f"Warning: despite {spec.stage}.{key}, training runs in PyTorch, because {obstacle}.")
    elif kernels.obstacle and spec.settings.compile is not True:
        log.info(f"training runs in PyTorch, because {kernels.obstacle}")
    if kernels.missing_for_compile and (spec.settings.compile is True or not kernels.obstacle):
        log.info("torch.compile lacks %s here, so training runs eagerly", kernels.missing_for_compile)
    if spec.distributed.is_main:
        if (before := read_json_or_empty(record).get("name", kernels.name)) != kernels.name:
            log.info(f"the last attempt ran {before}, and this one runs {kernels.name}, which rounds differently")
        write_json(record, {"name": kernels.name})


def _repeating_config(trainer: Trainer) -> list[str]:
    """The config lines with which a run that had a time budget can be repeated exactly."""
    spec = trainer.spec
    resolved = trainer.resolved
    rows = resolved.global_batch // spec.distributed.world_size
    micro = trainer.micro_rows
    step_budget = trainer.schedule.step_budget
    keys: dict[str, Any] = {"steps": step_budget.steps}
    if spec.chat is None:  # For chats, a number in place of `auto` would drop the long ones.
        keys["seq_len"] = spec.train.length
    keys |= {"batch_size": micro, "grad_accum": rows // micro} if rows % micro == 0 else {"batch_size": rows}
    if trainer.kernels.backend.compiles and spec.settings.compile == "auto":
        keys["compile"] = trainer.kernels.compiled
    keys["replans"] = step_budget.plans
    sections = {spec.stage: keys}
    if spec.fixed_keys is not None:
        sections = {"model": split_values(model_settings(resolved.model))[0], **sections}
    if spec.free_vocabulary:
        sections = {"tokenizer": {"vocab_size": spec.tokenizer.vocab_size}, **sections}
    return [
        f"  {name}: {{" + ", ".join(f"{key}: {json.dumps(value)}" for key, value in section.items()) + "}"
        for name, section in sections.items()
    ]


def log_start(trainer: Trainer, clock: Clock | None) -> None:
    """All processes call this together."""
    spec = trainer.spec
    runtime = trainer.runtime
    schedule = trainer.schedule
    if trainer.fitted != trainer.requested:
        rows = f"{trainer.micro_rows} sequence{'s' * (trainer.micro_rows > 1)}"
        checkpointing = ", with gradient checkpointing" if trainer.fitted.grad_checkpoint else ""
        log.info(f"to fit the memory, a step runs {rows} at a time{checkpointing}. The global batch stays the same.")
    length = spec.train.length
    sizes = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in trainer.model.parameter_counts().items())
    threads = f", {runtime.threads} thread{'s' * (runtime.threads > 1)}" if runtime.on_cpu else ""
    world_size = spec.distributed.world_size
    processes = f", in each of {world_size} processes" if world_size > 1 else ""
    kernels = (
        f", with {trainer.kernels.name}" if trainer.kernels.instructions else ", compiled" * trainer.kernels.compiled
    )
    log.debug(f"{sizes} on {runtime.name} in {runtime.precision}{kernels}{threads}{processes}")

    if clock and clock.spent_before:
        log.info(f"earlier attempts took {duration(clock.spent_before)} of the {duration(clock.budget)}")
    is_capped = schedule.steps == schedule.most_steps
    origin = trainer.batches.origin
    flops_left = run_flops(trainer) * (1 - origin.step / schedule.steps)
    flops_left *= (LORA_WORK if spec.settings.lora else 1) * MATMUL_TIMES[trainer.kernels.matmul]
    seconds = clock.left() if clock and not is_capped else flops_left / runtime.training_flops()
    epochs = trainer.batches.epoch(schedule.steps)
    steps = f"{'about ' if clock else ''}{schedule.steps:,} steps"
    passes = "1 epoch" if round(epochs, 3) == 1 else f"{epochs:.3g} epochs"
    tokens = trainer.batches.tokens(schedule.steps)
    log.debug(f"{steps} of {trainer.batches.size * spec.train.rows_per_example} × {length} tokens: {tokens:,} tokens")
    if origin.step:
        log.info(f"goes on from step {origin.step:,} of {spec.settings.continue_from}")
    log.info(
        f"{trainer.model.parameter_counts()['parameters']:,} parameters on {runtime.name}: "
        f"{steps}, {passes} over the data. "
        f"Expected time: about {duration(max(1, seconds))}"
    )
    if is_capped:
        log.info(f"size: auto stops at {epochs:.0f} epochs, so this run will end early. More text would use the time.")
    capped = f"{schedule.eval_rows * length:,} of {len(spec.validation) * length:,} tokens"
    extent = "the whole set" if schedule.eval_rows == len(spec.validation) else capped
    log.debug(f"validating every {schedule.eval_every:,} steps on {extent}")
    if schedule.lr_schedule.warmup >= schedule.steps:
        log.warning(f"Warning: {spec.stage}.warmup covers all {schedule.steps} steps, so the learning rate only rises.")
    elif spec.settings.warmup not in ("auto", schedule.lr_schedule.warmup):
        log.warning(
            f"Warning: {spec.stage}.warmup: {spec.settings.warmup} steps would reach into the decay of so short a "
            f"run, so it takes {schedule.lr_schedule.warmup}."
        )
    if trainer.regularisation.dropout:
        log.debug(f"dropout is {trainer.regularisation.dropout:g}, against memorising the text")
    # Many epochs over a few chats are often right. The report warns if their validation loss rises.
    is_guarded = trainer.regularisation.dropout or (
        trainer.regularisation.weight_decay_steps and trainer.param_groups[Role.HEAD].weight_decay
    )
    if spec.chat is None and epochs > MANY_EPOCHS and not is_guarded:
        log.warning(f"Warning: {epochs:.0f} epochs over the same data will memorise it. Add data, or shorten the run.")


def log_end(trainer: Trainer, clock: Clock | None) -> None:
    spec = trainer.spec
    resolved = trainer.resolved
    history = trainer.history
    step = history.best["step"]
    metric = trainer.supervision.best_model_metric
    if step == 0:
        log.warning(
            f"Warning: training never beat step 0 in {metric.title}, so the saved model is the one it started from. "
            f"Lower {spec.stage}.lr, train for longer, or check the data."
        )
    best = history.best[metric.key]
    sign = -1 if metric.higher_is_better else 1
    inherited = (record.get(metric.key, best) for record in history.records if record["step"] <= resolved.origin.step)
    earlier = min(inherited, key=lambda value: sign * value, default=best)
    if sign * (best - earlier) > MUCH_WORSE:
        log.warning(
            f"Warning: {spec.settings.continue_from} had a {metric.title} of {earlier:.4f} before this run went on "
            "from it. Unless the data has changed, its model is the better one."
        )
    seconds = clock.spent() if clock else history.seconds
    if clock:
        chosen = f"for {spec.settings.minutes:g} minutes on this machine it chose the following."
        log.info("\n".join([f"{chosen} To repeat it anywhere, use:", *_repeating_config(trainer)]))
    total = ", with the earlier run's steps" if resolved.continued and not clock else ""
    sample = ", on a sample of the held-out data" if trainer.schedule.eval_rows < len(spec.validation) else ""
    which = "Last" if metric.keeps_last else "Best"
    log.info(f"finished in {duration(seconds)}{total}. {which} {metric.title} {best:.4f}, at step {step:,}{sample}")


def run_flops(trainer: Trainer) -> float:
    spec = trainer.spec
    per_token = trainer.model_settings.flops_per_token(spec.tokenizer.vocab_size, spec.train.length)
    return per_token * trainer.batches.tokens(trainer.schedule.steps) * spec.backend.relative_work


def manifest_fields(trainer: Trainer) -> dict[str, Any]:
    """What a finished run records in its `manifest.json`."""
    spec = trainer.spec
    resolved = trainer.resolved
    runtime = trainer.runtime
    history = trainer.history
    schedule = trainer.schedule
    metric = trainer.supervision.best_model_metric.key
    continued = resolved.continued and {"id": spec.settings.continue_from, "step": resolved.continued.step}
    return {
        **({"continued_from": continued} if continued else {}),
        "device": runtime.name,
        "precision": runtime.precision,
        "threads": runtime.threads,
        "processes": spec.distributed.world_size,
        "sharding": "fsdp" if spec.sharded else "ddp",
        "compiled": trainer.kernels.compiled,
        "kernels": "native" if trainer.kernels.instructions else spec.settings.backend(spec.device),
        "matmul": trainer.kernels.matmul,
        "instructions": trainer.kernels.instructions,
        **trainer.model.parameter_counts(),
        "steps": schedule.steps,
        "tokens": trainer.batches.tokens(schedule.steps),
        "epochs": round(trainer.batches.epoch(schedule.steps), 4),
        "flops": run_flops(trainer),
        "seconds": round(history.seconds, 2),
        "best_step": history.best["step"],
        f"best_{metric}": history.best[metric],
        **({"keeps_last": True} if trainer.supervision.best_model_metric.keeps_last else {}),
        "peak_memory_bytes": runtime.peak_memory(),
        "resolved": {
            **asdict(resolved),
            **asdict(trainer.shortcuts),
            "dropout": trainer.regularisation.dropout,
            "replans": schedule.step_budget.plans,
            "seq_len": spec.train.length,
            "schedule": asdict(schedule.lr_schedule),
            "eval_every": schedule.eval_every,
            "eval_tokens": schedule.eval_rows * spec.train.length,
            "optimizer": {role.value: config.describe() for role, config in trainer.param_groups.items()},
        },
    }
