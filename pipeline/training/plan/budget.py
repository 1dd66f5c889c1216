"""Chooses what the config left open: the length and, for a time budget, the model's size and the batch."""

import bisect
import copy
import math
import statistics
import time
from dataclasses import replace
from typing import Any

import psutil

from pipeline.config.base import merged
from pipeline.config.families import model_settings
from pipeline.config.model import ModelSettings
from pipeline.data.batches import validation_batches
from pipeline.devices.runtime import Runtime, missing_compiler
from pipeline.errors import UserError
from pipeline.training.plan.assembly import Assembly
from pipeline.training.plan.schedule import length_in_rows
from pipeline.training.plan.shortcuts import SAMPLED_IDS
from pipeline.training.plan.spec import Choices, TrainingSpec

# A run repays a cold compilation from about this many FLOPs. A clock would make the choice, and so the bits, vary.
# In float32 a CPU spends nearly all its time in matrix products, which compiling cannot speed up.
COMPILE_FROM_FLOPS = {("cpu", "bf16"): 4e13, ("cpu", "fp32"): math.inf}
COMPILE_ON_ACCELERATORS_FROM_FLOPS = 1e16

# The best run that was found for 5e12 FLOPs. Larger budgets scale it: the model by their square root
# (Hoffmann et al., 2022), and the batch by their cube root (DeepSeek LLM, 2024).
ANCHOR_FLOPS, ANCHOR_PARAMETERS, ANCHOR_STEP_TOKENS = 5e12, 330_000, 2048
MEASURING_SHARE, LONGEST_MEASURING = 0.04, 30.0
FINISHING_SECONDS = 1.0


def wants_compiling(spec: TrainingSpec, choices: Choices) -> bool:
    return choices.compile if spec.settings.compile == "auto" else spec.settings.compile


def _choices(spec: TrainingSpec, shape: ModelSettings, runtime: Runtime, batch: int, rows: int) -> Choices:
    flops = shape.flops_per_token(spec.tokenizer.vocab_size, spec.train.length) * rows * spec.train.length
    least = COMPILE_FROM_FLOPS.get((runtime.device.type, runtime.precision), COMPILE_ON_ACCELERATORS_FROM_FLOPS)
    return Choices(shape.dump(without={"size"}), batch, rows, runtime.precision, flops >= least, runtime.on_cpu)


def _size_for(spec: TrainingSpec, fixed_keys: dict[str, Any], flops: float) -> ModelSettings:
    wanted = ANCHOR_PARAMETERS * math.sqrt(flops / ANCHOR_FLOPS)
    rungs = [model_settings(merged(rung, fixed_keys)) for rung in spec.model.ladder(spec.train.length) or [{}]]
    return min(rungs, key=lambda rung: abs(math.log(rung.parameters(0) / wanted)))


def _seconds_left(spec: TrainingSpec) -> float:
    """The budget covers the whole stage: imports, measuring and compilation too."""
    return 60 * (spec.settings.minutes or 0) - (time.time() - psutil.Process().create_time()) - FINISHING_SECONDS


def _steps_that_fit(spec: TrainingSpec, guess: Choices, runtime: Runtime) -> int:
    """Time each kind of step on a model that is then thrown away."""
    compiled = wants_compiling(spec, guess) and not missing_compiler(runtime.device)
    started = time.monotonic()
    trial = Assembly(replace(spec, start=copy.deepcopy(spec.start)), guess, runtime, compiled=compiled)
    setting_up = 2 * (time.monotonic() - started)
    shortcuts = trial.shortcuts
    last = trial.schedule.steps - 1
    # A step of each phase: short rows, a sampled softmax, and neither.
    probes = [0, min(last, shortcuts.short_steps), min(last, max(shortcuts.short_steps, shortcuts.sampled_steps))]
    times: dict[int, list[float]] = {step: [] for step in probes}
    validation = next(
        validation_batches(spec.validation, min(len(spec.validation), trial.micro_rows), trial.micro_rows)
    )
    evaluations: list[float] = []
    end = math.inf
    while runtime.distributed.broadcast(time.monotonic() < end) or len(evaluations) < 2:
        for step, own in times.items():
            started = time.monotonic()
            float(trial.backend.update(step, trial.batches.batch(step), 0.01)["grad_norm"])
            own.append(time.monotonic() - started)
        started = time.monotonic()
        trial.backend.evaluate([validation])
        evaluations.append(time.monotonic() - started)
        if len(evaluations) == 1:  # The first round compiles and allocates, and doesn't count.
            if not spec.backend.many_shapes:  # It keeps no compiled code, so the real run pays for that again.
                setting_up += sum(own[0] for own in times.values()) + evaluations[0]
            end = time.monotonic() + min(LONGEST_MEASURING, MEASURING_SHARE * 60 * (spec.settings.minutes or 0))
    short, sampled, plain = (statistics.median(times[step][1:]) for step in probes)

    def seconds(steps: int) -> float:
        own = trial.shortcuts_for(steps)
        schedule = trial.schedule_for(steps)
        middle = max(0, own.sampled_steps - own.short_steps)
        validations = (math.ceil(steps / schedule.eval_every) + len(schedule.snapshots)) * schedule.eval_rows
        validating = validations / trial.micro_rows * statistics.median(evaluations[1:])
        return own.short_steps * short + middle * sampled + (steps - own.short_steps - middle) * plain + validating

    return bisect.bisect_right(range(1, 2**40), _seconds_left(spec) - setting_up, key=seconds)


def choose(spec: TrainingSpec, runtime: Runtime) -> Choices:
    settings = spec.settings
    vocab_size = spec.tokenizer.vocab_size
    length = spec.train.length
    shape = spec.model
    if not settings.minutes:
        rows = length_in_rows(settings, spec.rows, spec.train, shape.parameters(vocab_size))
        return _choices(spec, shape, runtime, spec.rows, rows)

    flops = runtime.training_rate() * 60 * settings.minutes
    if spec.fixed_keys is not None:
        shape = _size_for(spec, spec.fixed_keys, flops)
    batch = spec.rows
    if spec.free_batch:
        step_tokens = ANCHOR_STEP_TOKENS * (flops / ANCHOR_FLOPS) ** (1 / 3)
        batch = min(len(spec.train), 2 ** max(0, round(math.log2(step_tokens / length))))
        batch = math.ceil(batch / spec.distributed.world_size) * spec.distributed.world_size
    rows = math.ceil(flops / shape.flops_per_token(min(vocab_size, 2 * SAMPLED_IDS), length) / length)
    guess = _choices(spec, shape, runtime, batch, max(rows, 3 * batch))
    steps = runtime.distributed.broadcast(_steps_that_fit(spec, guess, runtime))
    if steps < 1:
        raise UserError(f"{spec.stage}.minutes: {settings.minutes} is too short for one step here. Allow more time.")
    return replace(guess, total_rows=steps * batch)
