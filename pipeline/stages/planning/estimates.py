"""Rough memory and time for a cluster job, from its model and data. They may be low, as a retry asks for more."""

import math
from pathlib import Path

from pipeline.config.data_roles import TRAINED_CHAT_ROLES
from pipeline.config.families import saved_settings
from pipeline.config.model import ModelSettings
from pipeline.config.outputs import AUTO_PROMPTS, SPLIT_OFF_SAMPLE
from pipeline.config.training import TOKENS_PER_PARAMETER
from pipeline.engine.planning.declarations import Resources
from pipeline.engine.planning.graph import FINDINGS
from pipeline.engine.planning.variant import Variant
from pipeline.store.atomic import read_json_or_empty
from pipeline.store.entries import Entry
from pipeline.store.jobs import STORE, Job

USUAL_VOCAB_SIZE = 32_768
USUAL_LENGTH = 512
BYTES_PER_TOKEN = 4
UNKNOWN_DOWNLOAD_TOKENS = 1e9
# Sustained FLOP per second. The GPU's is a guess for a small model on a data-centre card.
GPU_RATE = 4e13
CPU_CORE_RATE = 2e10
FLOAT32_SHARE = 0.2  # Scoring is in float32, at this share of a GPU's rate.
GENERATED_COST = 10  # Generating a token costs as much as scoring this many.
USUAL_HELD_OUT_TOKENS = 2e6
USUAL_TASK_ITEMS = 10_000
USUAL_ITEM_TOKENS = 400
USUAL_ANSWER_TOKENS = 30
DATA_BYTES_PER_MINUTE = 1e8
DATA_EDGES = ("documents", "train", "pairs", *(role.name for role in TRAINED_CHAT_ROLES))


def _data_bytes(job: Job, variant: Variant) -> float:
    """What a job reads: its inputs as they are stored, or else what those will be made from."""
    if job.stage == "download" and not job.paths:
        return float(BYTES_PER_TOKEN * (job.settings["source"]["max_tokens"] or UNKNOWN_DOWNLOAD_TOKENS))
    size: float = sum(Path(path).stat().st_size for name, path in job.paths.items() if name != FINDINGS)
    for name, ref in job.inputs.items():
        if name.partition("/")[0] not in DATA_EDGES:
            continue
        entry = Entry.of(STORE, ref)
        if entry.out.exists() and entry.done.exists():
            size += 2 * sum(path.stat().st_size for path in entry.out.glob(f"{ref.part}*"))  # Both are compact forms.
        else:
            size += _data_bytes(variant.graph.jobs[ref.key], variant)
    return float(size / job.settings.get("shard", (0, 1))[1])


def _model(variant: Variant) -> ModelSettings:
    """A Hub model's size is known once it is downloaded, which is before any job that loads it asks for its share."""
    adopted = variant.job("adopt")
    if adopted is None:
        return variant.setup.model
    folder = Entry.of(STORE, adopted).out / "model"
    saved = read_json_or_empty(folder / "config.json").get("snakelm")
    return saved_settings(saved["model"], folder) if saved else variant.setup.model


def _rate(job: Job, variant: Variant, on_gpu: bool) -> float:
    per_process = GPU_RATE if on_gpu else CPU_CORE_RATE * variant.config.cluster.cpus_per_process
    return float(job.options.get("processes", 1) * per_process)


def streaming(job: Job, variant: Variant, on_gpu: bool) -> Resources:
    return Resources(2000, 10 + _data_bytes(job, variant) / DATA_BYTES_PER_MINUTE)


def indexing(job: Job, variant: Variant, on_gpu: bool) -> Resources:
    """For a job whose memory grows with its input."""
    size = _data_bytes(job, variant)
    return Resources(2000 + size / 1e7, 10 + size / DATA_BYTES_PER_MINUTE)


def _forward_passes(job: Job, variant: Variant, on_gpu: bool, scored: float, generated: float = 0) -> Resources:
    """For a job that scores and generates these numbers of tokens."""
    model = _model(variant)
    flops = (scored + GENERATED_COST * generated) * model.flops_per_token(USUAL_VOCAB_SIZE, USUAL_LENGTH) / 3
    seconds = flops / (_rate(job, variant, on_gpu) * (FLOAT32_SHARE if on_gpu else 1))
    return Resources(3000 + 12 * model.parameters(USUAL_VOCAB_SIZE) / 1e6, 20 + math.ceil(seconds / 60))


def scoring(job: Job, variant: Variant, on_gpu: bool) -> Resources:
    """For a job that scores all of its data once."""
    return _forward_passes(job, variant, on_gpu, _data_bytes(job, variant) / BYTES_PER_TOKEN)


def evaluating(job: Job, variant: Variant, on_gpu: bool) -> Resources:
    settings = variant.config.eval
    models = sum(name.startswith("model/") for name in job.inputs) + bool(job.files)
    prompts = AUTO_PROMPTS if settings.prompts == "auto" else len(settings.prompts)
    chats = settings.max_chats or (USUAL_TASK_ITEMS if variant.config.data.chat_validation else SPLIT_OFF_SAMPLE)
    generated = (chats * ("chats" in job.inputs) + prompts) * settings.max_tokens
    return _forward_passes(job, variant, on_gpu, models * USUAL_HELD_OUT_TOKENS, models * generated)


def benchmarking(job: Job, variant: Variant, on_gpu: bool) -> Resources:
    """Planning knows neither a task's size nor whether it generates, so each counts as a large one of both kinds."""
    settings = variant.config.eval
    items = len(settings.tasks) * (settings.task_limit or USUAL_TASK_ITEMS)
    scored = items * USUAL_ITEM_TOKENS * (1 + (settings.shots or 0))
    return _forward_passes(job, variant, on_gpu, scored, items * USUAL_ANSWER_TOKENS)


def answering(job: Job, variant: Variant, on_gpu: bool) -> Resources:
    """For reinforcement learning: training, plus the generation of the rollouts."""
    config = variant.config
    stage = config.rl
    needs = training(job, variant, on_gpu)
    if stage.minutes:
        return needs
    prompts = (stage.steps or 0) * stage.rows or (stage.epochs or 1) * USUAL_TASK_ITEMS / config.world
    length = stage.max_tokens if isinstance(stage.max_tokens, int) else USUAL_ITEM_TOKENS / 4
    writing = _forward_passes(job, variant, on_gpu, 0, prompts * config.processes * stage.group_size * length)
    return Resources(needs.megabytes + config.processes * writing.megabytes / 2, needs.minutes + writing.minutes)


def training(job: Job, variant: Variant, on_gpu: bool) -> Resources:
    config = variant.config
    model = _model(variant)
    stage = config.stages[job.stage]
    parameters = model.parameters(USUAL_VOCAB_SIZE)
    length = stage.seq_len if isinstance(stage.seq_len, int) else USUAL_LENGTH
    epoch = _data_bytes(job, variant) / BYTES_PER_TOKEN
    tokens = stage.tokens or (stage.steps or 0) * stage.rows * config.world * length or (stage.epochs or 0) * epoch
    tokens = tokens or min(stage.usual_epochs * epoch, TOKENS_PER_PARAMETER * parameters)
    flops = tokens * model.flops_per_token(USUAL_VOCAB_SIZE, length)
    minutes = stage.minutes or flops / (60 * _rate(job, variant, on_gpu) * config.nodes)
    # On a GPU the host still holds the weights and a checkpoint on its way to the disk.
    activations = 0 if on_gpu else 140 * stage.batch_size * length * model.width * model.depth
    per_parameter = 10 if stage.lora else 24  # LoRA peaks when it merges, with a float32 copy.
    return Resources(config.processes * (2500 + (per_parameter * parameters + activations) / 1e6), 10 + 1.5 * minutes)
