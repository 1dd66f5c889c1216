"""Chooses what the config left open: the length and, for a time budget, the model's size and the batch."""

import copy
import math
import statistics
from dataclasses import replace
from typing import Any

from pipeline.config.base import merged
from pipeline.config.families import model_settings
from pipeline.config.model import ModelSettings
from pipeline.devices.runtime import Runtime
from pipeline.errors import UserError
from pipeline.training import clock
from pipeline.training.clock import Clock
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
MEASURING_SHARE, LONGEST_MEASURING = 0.005, 5.0


def _choices(spec: TrainingSpec, shape: ModelSettings, runtime: Runtime, batch: int, rows: int) -> Choices:
    flops = shape.flops_per_token(spec.tokenizer.vocab_size, spec.train.length) * rows * spec.train.length
    least = COMPILE_FROM_FLOPS.get((runtime.device.type, runtime.precision), COMPILE_ON_ACCELERATORS_FROM_FLOPS)
    return Choices(shape.dump(without={"size"}), batch, rows, runtime.precision, flops >= least, runtime.on_cpu)


def _size_for(spec: TrainingSpec, fixed_keys: dict[str, Any], flops: float) -> ModelSettings:
    wanted = ANCHOR_PARAMETERS * math.sqrt(flops / ANCHOR_FLOPS)
    rungs = [model_settings(merged(rung, fixed_keys)) for rung in spec.model.ladder(spec.train.length) or [{}]]
    return min(rungs, key=lambda rung: abs(math.log(rung.parameters(0) / wanted)))


def _seconds_per_step(spec: TrainingSpec, guess: Choices, runtime: Runtime, seconds: float) -> float:
    """On a model that is then thrown away. The clock corrects what this gets wrong."""
    trial = Assembly(replace(spec, start=copy.deepcopy(spec.start)), guess, runtime)
    step = min(trial.schedule.steps - 1, trial.shortcuts.short_steps)
    times: list[float] = []
    while runtime.distributed.broadcast(len(times) < 3 or sum(times[1:]) < seconds):
        started = clock.now()
        float(trial.backend.update(step, trial.batches.batch(step), 0.01)["grad_norm"])
        times.append(clock.now() - started)
    return runtime.distributed.broadcast(statistics.median(times[1:]))  # The first compiles and allocates.


def choose(spec: TrainingSpec, runtime: Runtime, budget: Clock | None = None) -> Choices:
    settings = spec.settings
    vocab_size = spec.tokenizer.vocab_size
    length = spec.train.length
    shape = spec.model
    if not budget:
        rows = length_in_rows(settings, spec.rows, spec.train, shape.parameters(vocab_size))
        return _choices(spec, shape, runtime, spec.rows, rows)

    flops = runtime.training_rate() * budget.budget
    if spec.fixed_keys is not None:
        shape = _size_for(spec, spec.fixed_keys, flops)
    batch = spec.rows
    if spec.free_batch:
        step_tokens = ANCHOR_STEP_TOKENS * (flops / ANCHOR_FLOPS) ** (1 / 3)
        batch = min(len(spec.train), 2 ** max(0, round(math.log2(step_tokens / length))))
        batch = math.ceil(batch / spec.distributed.world_size) * spec.distributed.world_size
    rows = math.ceil(flops / shape.flops_per_token(min(vocab_size, 2 * SAMPLED_IDS), length) / length)
    guess = _choices(spec, shape, runtime, batch, max(rows, 3 * batch))
    each = _seconds_per_step(spec, guess, runtime, min(LONGEST_MEASURING, MEASURING_SHARE * budget.budget))
    steps = runtime.distributed.broadcast(math.floor(0.95 * budget.left() / each))
    if steps < 1:
        raise UserError(f"{spec.stage}.minutes: {settings.minutes} is too short for one step here. Allow more time.")
    return replace(guess, total_rows=steps * batch)
