"""Chooses what the config left open: the length and, for a time budget, the model's size and the batch."""

import bisect
import copy
import json
import logging
import math
import statistics
import time
from dataclasses import replace

import psutil

from pipeline.config.base import merged
from pipeline.config.families.base import GENERATION_KEYS
from pipeline.config.models import ModelSettings, model_settings
from pipeline.data.batches import validation_batches
from pipeline.errors import UserError
from pipeline.runtime import Runtime, missing_compiler
from pipeline.training.assembly import Assembly, Assignment, Choices
from pipeline.training.course import length_in_rows
from pipeline.training.head_start import SAMPLED_IDS

log = logging.getLogger(__name__)

# A run repays a cold compilation from about this many FLOPs. A clock would make the choice, and so the bits, vary.
# In float32 a CPU spends nearly all its time in matrix products, which compiling cannot speed up.
COMPILE_FROM_FLOPS = {("cpu", "bf16"): 4e13, ("cpu", "fp32"): math.inf}
COMPILE_ON_ACCELERATORS_FROM_FLOPS = 1e16

# The best run that was found for 5e12 FLOPs. Larger budgets scale it: the model by their square root
# (Hoffmann et al., 2022), and the batch by their cube root (DeepSeek LLM, 2024).
ANCHOR_FLOPS, ANCHOR_PARAMETERS, ANCHOR_STEP_TOKENS = 5e12, 330_000, 2048
MEASURING_SHARE, LONGEST_MEASURING = 0.04, 30.0
FINISHING_SECONDS = 1.0


def expected_rate(runtime: Runtime) -> float:
    """FLOP per second of a training step, roughly."""
    return runtime.team.decide(runtime.matrix_rate()) * runtime.team.size * (0.6 if runtime.on_cpu else 0.25)


def wants_compiling(job: Assignment, choices: Choices) -> bool:
    return choices.compile if job.settings.compile == "auto" else job.settings.compile


def _choices(job: Assignment, shape: ModelSettings, runtime: Runtime, batch: int, rows: int) -> Choices:
    flops = shape.flops_per_token(job.tokenizer.vocab_size, job.train.length) * rows * job.train.length
    least = COMPILE_FROM_FLOPS.get((runtime.device.type, runtime.precision), COMPILE_ON_ACCELERATORS_FROM_FLOPS)
    return Choices(shape.dump(without={"size"}), batch, rows, runtime.precision, flops >= least, runtime.on_cpu)


def _size_for(job: Assignment, shape: ModelSettings, flops: float) -> ModelSettings:
    wanted = ANCHOR_PARAMETERS * math.sqrt(flops / ANCHOR_FLOPS)
    rungs = [model_settings(merged(rung, job.shape)) for rung in shape.ladder(job.train.length)]
    return min(rungs, key=lambda rung: abs(math.log(rung.parameters(0) / wanted)))


def _seconds_left(job: Assignment) -> float:
    """The budget covers the whole stage: imports, measuring and compilation too."""
    return 60 * (job.settings.minutes or 0) - (time.time() - psutil.Process().create_time()) - FINISHING_SECONDS


def _steps_that_fit(job: Assignment, guess: Choices, runtime: Runtime) -> int:
    """Time each kind of step on a model that is then thrown away."""
    compiled = wants_compiling(job, guess) and not missing_compiler(runtime.device)
    started = time.monotonic()
    trial = Assembly(replace(job, start=copy.deepcopy(job.start)), guess, runtime, compiled=compiled)
    setting_up = 2 * (time.monotonic() - started)
    shortcuts, last = trial.shortcuts, trial.course.steps - 1
    # A step of each phase: short rows, a sampled softmax, and neither.
    probes = [0, min(last, shortcuts.short_steps), min(last, max(shortcuts.short_steps, shortcuts.sampled_steps))]
    times: dict[int, list[float]] = {step: [] for step in probes}
    validation = next(validation_batches(job.validation, min(len(job.validation), trial.micro_rows), trial.micro_rows))
    evaluations: list[float] = []
    end = math.inf
    while runtime.team.decide(time.monotonic() < end) or len(evaluations) < 2:
        for step, own in times.items():
            started = time.monotonic()
            float(trial.backend.update(step, trial.batches.batch(step), 0.01)["grad_norm"])
            own.append(time.monotonic() - started)
        started = time.monotonic()
        trial.backend.evaluate([validation])
        evaluations.append(time.monotonic() - started)
        if len(evaluations) == 1:  # The first round compiles and allocates, and doesn't count.
            if not job.backend.many_shapes:  # It keeps no compiled code, so the real run pays for that again.
                setting_up += sum(own[0] for own in times.values()) + evaluations[0]
            end = time.monotonic() + min(LONGEST_MEASURING, MEASURING_SHARE * 60 * (job.settings.minutes or 0))
    short, sampled, plain = (statistics.median(times[step][1:]) for step in probes)

    def seconds(steps: int) -> float:
        own, course = trial.shortcuts_for(steps), trial.course_for(steps)
        middle = max(0, own.sampled_steps - own.short_steps)
        validations = (math.ceil(steps / course.eval_every) + len(course.snapshots)) * course.eval_rows
        validating = validations / trial.micro_rows * statistics.median(evaluations[1:])
        return own.short_steps * short + middle * sampled + (steps - own.short_steps - middle) * plain + validating

    return bisect.bisect_right(range(1, 2**40), _seconds_left(job) - setting_up, key=seconds)


def choose(job: Assignment, runtime: Runtime) -> Choices:
    settings, vocab_size, length = job.settings, job.tokenizer.vocab_size, job.train.length
    shape = job.model_settings
    if not settings.minutes:
        rows = length_in_rows(settings, job.rows, job.train, shape.parameters(vocab_size), chats=job.chat is not None)
        return _choices(job, shape, runtime, job.rows, rows)

    flops, batch = expected_rate(runtime) * 60 * settings.minutes, job.rows
    if shape.size == "auto":
        shape = _size_for(job, shape, flops)
    if job.free_batch:
        step_tokens = ANCHOR_STEP_TOKENS * (flops / ANCHOR_FLOPS) ** (1 / 3)
        batch = min(len(job.train), 2 ** max(0, round(math.log2(step_tokens / length))))
        batch = math.ceil(batch / job.team.size) * job.team.size
    rows = math.ceil(flops / shape.flops_per_token(min(vocab_size, 2 * SAMPLED_IDS), length) / length)
    guess = _choices(job, shape, runtime, batch, max(rows, 3 * batch))
    steps = runtime.team.decide(_steps_that_fit(job, guess, runtime))
    if steps < 1:
        raise UserError(f"{job.stage}.minutes: {settings.minutes} is too short for one step here. Allow more time.")
    own = batch // job.team.size
    micro = min(own, settings.batch_size)
    split = f"batch_size: {micro}, grad_accum: {own // micro}" if own % micro == 0 else f"batch_size: {own}"
    shown = {key: value for key, value in guess.model.items() if key in job.shape or key not in GENERATION_KEYS}
    keys = ", ".join(f"{key}: {json.dumps(value)}" for key, value in shown.items())
    model = f"  model: {{{keys}}}\n" if job.shape.get("size") == "auto" else ""
    log.info(
        f"for {settings.minutes:g} minutes on this machine it chose the following. To repeat it anywhere, use:\n"
        f"{model}  {job.stage}: {{steps: {steps}, seq_len: {length}, {split}}}"
    )
    return replace(guess, total_rows=steps * batch)
