"""Resolves the `auto` settings: the run's length and, under a time budget, the model's size and the batch size."""

import copy
import math
import statistics
from dataclasses import replace

from pipeline.config.families import model_settings
from pipeline.config.model import ModelSettings
from pipeline.data.seeding import stream_seed
from pipeline.devices.runtime import Runtime
from pipeline.errors import UserError
from pipeline.training import clock
from pipeline.training.backends.shapes import MOST_SHAPES
from pipeline.training.clock import Clock
from pipeline.training.counts import SAMPLED_IDS
from pipeline.training.plan.micro_batch import fewest_rows, room_beside
from pipeline.training.plan.schedule import length_in_rows
from pipeline.training.plan.size import default_batch, ladder, nearest, shape_for_text
from pipeline.training.spec import ResolvedSettings, TrainingSpec
from pipeline.training.trainer import Trainer

# Compiling pays from about this many FLOPs. Deciding by a clock would make the weights differ between reruns.
# In bf16 a CPU takes up to a minute to compile, and then saves a quarter. In float32 it saves nothing.
COMPILE_ON_CPUS_FROM_FLOPS = {"bf16": 2e14, "fp16": math.inf, "fp32": math.inf}
# An estimate: a minute or two on the cards that have each precision.
COMPILE_ON_ACCELERATORS_FROM_FLOPS = {"bf16": 1e16, "fp16": 2e15, "fp32": 1e15}
COMPILE_FROM_MINUTES = 5

# The best run that was found for 7.5e12 FLOPs. Other budgets scale it: the model by their square root
# (Hoffmann et al., 2022), and the batch by their cube root (DeepSeek LLM, 2024).
# At that budget, 2 layers of width 96 beat 2 × 128 and 3 × 96 by 0.015 bits per byte. Twice the batch gained nothing,
# and doubling it after 60% of a run cost 0.01, so there is no batch ramp.
ANCHOR_FLOPS = 7.5e12
ANCHOR_PARAMETERS = 170_000
ANCHOR_STEP_TOKENS = 2048
# A small corpus limits both the model and the batch.
MOST_PARAMETERS_PER_TOKEN = 5
FEWEST_EPOCH_STEPS = 128
# An accelerator could pass over it thousands of times. Instead it trains a larger model, and then ends early.
MOST_EPOCHS = 32
SMALLEST_STEP_TOKENS = 1024
# Timing the step takes this share of the budget, and at most this many seconds.
MEASURING_SHARE = 0.004
LONGEST_MEASURING = 5.0
TRIAL_TOKENS = 2**16


def _order_seed(spec: TrainingSpec) -> int | None:
    """Continued pretraining gets a new order of rows, as the model may have seen this text under this very seed."""
    if spec.start is None or spec.chat:
        return None
    before = spec.start.training
    return stream_seed(spec.seed, "order after", before.step, before.tokens, repr(before.val_loss))


def resolve_fixed(
    spec: TrainingSpec, shape: ModelSettings, runtime: Runtime, batch: int, rows: int
) -> ResolvedSettings:
    """Resolves the rest, chiefly whether to compile, once the model, the global batch and the total rows are known."""
    flops = shape.flops_per_token(spec.tokenizer.vocab_size, spec.train.length) * rows * spec.train.length
    thresholds = COMPILE_ON_CPUS_FROM_FLOPS if runtime.on_cpu else COMPILE_ON_ACCELERATORS_FROM_FLOPS
    break_even_flops = thresholds[runtime.precision]
    if spec.chat and (spec.train.rows_per_example > 1 or not shape.packs):
        break_even_flops *= MOST_SHAPES / 2  # Each shape is compiled, the later ones faster.
    if spec.supervision:  # Its batches have ever new shapes.
        break_even_flops = math.inf
    has_time = (spec.settings.minutes or math.inf) >= COMPILE_FROM_MINUTES
    compiles = shape.repays_compiling and flops >= break_even_flops and has_time
    model = shape.dump(without={"size"})
    # An accelerator takes as much of a batch that the run chose as its memory holds.
    micro_rows = batch if spec.free_batch and runtime.free_memory() is not None else None
    return ResolvedSettings(
        model, batch, rows, runtime.precision, compiles, runtime.on_cpu, micro_rows, order_seed=_order_seed(spec)
    )


def _limits_epochs(spec: TrainingSpec, runtime: Runtime) -> bool:
    return spec.fixed_keys is not None and not runtime.on_cpu


def _size_for(spec: TrainingSpec, runtime: Runtime, flops: float, free: int | None) -> ModelSettings:
    if spec.fixed_keys is None:
        return spec.model
    tokens = len(spec.train) * spec.train.length
    wanted = ANCHOR_PARAMETERS * math.sqrt(flops / ANCHOR_FLOPS)
    if _limits_epochs(spec, runtime):
        wanted = max(wanted, flops / (6 * MOST_EPOCHS * tokens))
    wanted = min(wanted, MOST_PARAMETERS_PER_TOKEN * tokens)
    rungs = ladder(spec)
    fitting = [rung for rung in rungs if free is None or room_beside(spec, rung, free) > free / 10]
    return nearest(fitting or rungs[:1], wanted)


def _batch_for(spec: TrainingSpec, runtime: Runtime, flops: float, fewest: float) -> int:
    if not spec.free_batch:
        return spec.rows
    rows = max(fewest, ANCHOR_STEP_TOKENS * (flops / ANCHOR_FLOPS) ** (1 / 3) / spec.train.length)
    rows = max(min(rows, len(spec.train) / FEWEST_EPOCH_STEPS / 2**0.5), SMALLEST_STEP_TOKENS / spec.train.length)
    batch = min(len(spec.train), 2 ** max(0, round(math.log2(rows))))
    # Processes share out the rows, and so do the threads of a native step.
    threads = runtime.distributed.broadcast(runtime.threads) if runtime.on_cpu and spec.model.native_step else 1
    sharers = spec.distributed.world_size * threads
    return math.ceil(batch / sharers) * sharers


def _row_flops(spec: TrainingSpec, shape: ModelSettings) -> float:
    ids = min(spec.tokenizer.vocab_size, 2 * SAMPLED_IDS)
    return shape.flops_per_token(ids, spec.train.length) * spec.train.length


def _guess(spec: TrainingSpec, runtime: Runtime, rate: float, seconds: float) -> ResolvedSettings:
    flops = rate * seconds
    free = runtime.distributed.broadcast(runtime.free_memory())
    shape = _size_for(spec, runtime, flops, free)
    batch = _batch_for(spec, runtime, flops, 0 if runtime.on_cpu else fewest_rows(spec, shape, rate))
    rows = flops / _row_flops(spec, shape)
    most_steps = math.ceil(MOST_EPOCHS * len(spec.train) / batch) if _limits_epochs(spec, runtime) else None
    rows = min(rows, most_steps * batch) if most_steps else rows
    return replace(resolve_fixed(spec, shape, runtime, batch, max(math.ceil(rows), 3 * batch)), most_steps=most_steps)


def steps_that_fit(spec: TrainingSpec, guess: ResolvedSettings, runtime: Runtime, budget: Clock) -> float:
    """Times a few steps of a throwaway trainer. During training, the clock corrects this estimate."""
    trial = Trainer(replace(spec, start=copy.deepcopy(spec.start)), guess, runtime, counted_tokens=TRIAL_TOKENS)
    step = min(trial.schedule.steps - 1, trial.shortcuts.short_steps)
    seconds = min(LONGEST_MEASURING, MEASURING_SHARE * budget.budget)
    times: list[float] = []
    while runtime.distributed.broadcast(len(times) < 3 or sum(times[1:]) < seconds):
        started = clock.now()
        batch, _ = trial.supervision.prepare_batch(trial.backend, step, trial.batches.batch(step))
        float(trial.backend.update(step, batch, 0.01)["grad_norm"])
        times.append(clock.now() - started)
    # The first step doesn't count, as it compiles and allocates.
    return runtime.distributed.broadcast(0.95 * budget.left() / statistics.median(times[1:]))


def resolve_settings(spec: TrainingSpec, runtime: Runtime, budget: Clock | None = None) -> ResolvedSettings:
    """All processes call this together. `budget` is the clock of a run with `minutes`."""
    settings = spec.settings
    if not budget:
        shape = shape_for_text(spec)
        batch = default_batch(spec)
        return resolve_fixed(spec, shape, runtime, batch, length_in_rows(spec, shape, batch))

    seconds = max(1, runtime.distributed.broadcast(budget.left()))
    guess = _guess(spec, runtime, runtime.training_flops(), seconds)
    steps = steps_that_fit(spec, guess, runtime, budget)
    if runtime.on_cpu and not guess.compile and steps >= 1:
        # CPUs differ widely in the share of their matrix rate that a step reaches.
        flops = steps * guess.global_batch * _row_flops(spec, model_settings(guess.model))
        better = _guess(spec, runtime, flops / seconds, seconds)
        if (better.model, better.global_batch) != (guess.model, guess.global_batch):
            guess = replace(better, compile=False)
            steps = steps_that_fit(spec, guess, runtime, budget)
    if steps < 1:
        raise UserError(f"{spec.stage}.minutes: {settings.minutes} is too short for one step here. Allow more time.")
    return replace(guess, total_rows=math.floor(min(steps, guess.most_steps or steps)) * guess.global_batch)
