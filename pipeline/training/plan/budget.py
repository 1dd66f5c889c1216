"""Chooses what the config left open: the length and, for a time budget, the model's size and the batch."""

import copy
import math
import statistics
from dataclasses import replace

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
# In bf16 a CPU takes up to a minute to compile, and then saves a quarter. In float32 it saves nothing.
COMPILE_FROM_FLOPS = {("cpu", "bf16"): 2e14, ("cpu", "fp32"): math.inf}
COMPILE_ON_ACCELERATORS_FROM_FLOPS = 1e16
COMPILE_FROM_MINUTES = 5

# The best run that was found for 7.5e12 FLOPs. Other budgets scale it: the model by their square root
# (Hoffmann et al., 2022), and the batch by their cube root (DeepSeek LLM, 2024).
ANCHOR_FLOPS, ANCHOR_PARAMETERS, ANCHOR_STEP_TOKENS = 7.5e12, 170_000, 2048
# Little text limits both.
MOST_PARAMETERS_PER_TOKEN = 5
FEWEST_EPOCH_STEPS = 128
SMALLEST_STEP_TOKENS = 1024
MEASURING_SHARE, LONGEST_MEASURING = 0.004, 5.0
TRIAL_TOKENS = 2**16


def _choices(spec: TrainingSpec, shape: ModelSettings, runtime: Runtime, batch: int, rows: int) -> Choices:
    flops = shape.flops_per_token(spec.tokenizer.vocab_size, spec.train.length) * rows * spec.train.length
    least = COMPILE_FROM_FLOPS.get((runtime.device.type, runtime.precision), COMPILE_ON_ACCELERATORS_FROM_FLOPS)
    compiles = flops >= least and (spec.settings.minutes or math.inf) >= COMPILE_FROM_MINUTES
    return Choices(shape.dump(without={"size"}), batch, rows, runtime.precision, compiles, runtime.on_cpu)


def _size_for(spec: TrainingSpec, flops: float) -> ModelSettings:
    if spec.fixed_keys is None:
        return spec.model
    most = MOST_PARAMETERS_PER_TOKEN * len(spec.train) * spec.train.length
    wanted = min(most, ANCHOR_PARAMETERS * math.sqrt(flops / ANCHOR_FLOPS))
    rungs = [model_settings(merged(rung, spec.fixed_keys)) for rung in spec.model.ladder(spec.train.length) or [{}]]
    return min(rungs, key=lambda rung: abs(math.log(rung.parameters(0) / wanted)))


def _batch_for(spec: TrainingSpec, runtime: Runtime, flops: float) -> int:
    if not spec.free_batch:
        return spec.rows
    rows = ANCHOR_STEP_TOKENS * (flops / ANCHOR_FLOPS) ** (1 / 3) / spec.train.length
    rows = max(min(rows, len(spec.train) / FEWEST_EPOCH_STEPS / 2**0.5), SMALLEST_STEP_TOKENS / spec.train.length)
    batch = min(len(spec.train), 2 ** max(0, round(math.log2(rows))))
    # Processes share out the rows, and so do the threads of a native step.
    threads = runtime.distributed.broadcast(runtime.threads) if runtime.on_cpu and spec.model.native_step else 1
    sharers = spec.distributed.world_size * threads
    return math.ceil(batch / sharers) * sharers


def _row_flops(spec: TrainingSpec, shape: ModelSettings) -> float:
    ids = min(spec.tokenizer.vocab_size, 2 * SAMPLED_IDS)
    return shape.flops_per_token(ids, spec.train.length) * spec.train.length


def _guess(spec: TrainingSpec, runtime: Runtime, flops: float) -> Choices:
    shape = _size_for(spec, flops)
    batch = _batch_for(spec, runtime, flops)
    return _choices(spec, shape, runtime, batch, max(math.ceil(flops / _row_flops(spec, shape)), 3 * batch))


def _steps_that_fit(spec: TrainingSpec, guess: Choices, runtime: Runtime, budget: Clock) -> float:
    """Timed on a model that is then thrown away. The clock corrects what this gets wrong."""
    trial = Assembly(replace(spec, start=copy.deepcopy(spec.start)), guess, runtime, counted_tokens=TRIAL_TOKENS)
    step = min(trial.schedule.steps - 1, trial.shortcuts.short_steps)
    seconds = min(LONGEST_MEASURING, MEASURING_SHARE * budget.budget)
    times: list[float] = []
    while runtime.distributed.broadcast(len(times) < 3 or sum(times[1:]) < seconds):
        started = clock.now()
        float(trial.backend.update(step, trial.batches.batch(step), 0.01)["grad_norm"])
        times.append(clock.now() - started)
    # The first compiles and allocates.
    return runtime.distributed.broadcast(0.95 * budget.left() / statistics.median(times[1:]))


def choose(spec: TrainingSpec, runtime: Runtime, budget: Clock | None = None) -> Choices:
    settings = spec.settings
    if not budget:
        rows = length_in_rows(settings, spec.rows, spec.train, spec.model.parameters(spec.tokenizer.vocab_size))
        return _choices(spec, spec.model, runtime, spec.rows, rows)

    guess = _guess(spec, runtime, runtime.training_rate() * max(1, runtime.distributed.broadcast(budget.left())))
    steps = _steps_that_fit(spec, guess, runtime, budget)
    if runtime.on_cpu and not guess.compile and steps >= 1:
        # CPUs differ widely in the share of their matrix rate that a step reaches.
        better = _guess(spec, runtime, steps * guess.global_batch * _row_flops(spec, model_settings(guess.model)))
        if (better.model, better.global_batch) != (guess.model, guess.global_batch):
            guess = replace(better, compile=False)
            steps = _steps_that_fit(spec, guess, runtime, budget)
    if steps < 1:
        raise UserError(f"{spec.stage}.minutes: {settings.minutes} is too short for one step here. Allow more time.")
    return replace(guess, total_rows=math.floor(steps) * guess.global_batch)
