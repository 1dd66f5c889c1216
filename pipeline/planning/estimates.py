"""Rough needs of a job, from the sizes of its model and its data. A retry asks for more, so they may err low."""

import math
from dataclasses import dataclass
from pathlib import Path

from pipeline.config.models import ModelSettings
from pipeline.config.training import TrainSettings
from pipeline.planning.plan import Plan
from pipeline.store.jobs import Job

USUAL_IDS, USUAL_LENGTH, BYTES_PER_TOKEN, UNKNOWN_DOWNLOAD = 32_768, 512, 4, 4e9
# Sustained FLOP per second. The GPU's is a guess for a small model on a data-centre card.
GPU_RATE, CPU_CORE_RATE = 4e13, 2e10
DATA_BYTES_PER_MINUTE = 1e8


@dataclass(frozen=True)
class Needs:
    megabytes: float
    minutes: float


def data_bytes(plan: Plan, job: Job) -> float:
    """What a job reads: its inputs as they are stored, or else what those will be made from."""
    if job.stage == "download" and not job.paths:
        return BYTES_PER_TOKEN * (job.settings["source"]["max_tokens"] or UNKNOWN_DOWNLOAD / BYTES_PER_TOKEN)
    size: float = sum(Path(path).stat().st_size for path in job.paths.values())
    for name, ref in job.inputs.items():
        if name.partition("/")[0] in ("documents", "train", "chats", "pairs"):
            source = plan.graph.jobs[ref.key]
            if (out := plan.entry(source).out).exists() and plan.entry(source).done.exists():
                size += 2 * sum(path.stat().st_size for path in out.glob(f"{ref.part}*"))  # Both are compact forms.
            else:
                size += data_bytes(plan, source)
    return size / job.settings.get("shard", (0, 1))[1]


def _training(job: Job, model: ModelSettings, stage: TrainSettings, size: float, rate: float, *, gpu: bool) -> Needs:
    processes, nodes, parameters = job.options["processes"], job.options["nodes"], model.parameters(USUAL_IDS)
    length = stage.seq_len if isinstance(stage.seq_len, int) else USUAL_LENGTH
    tokens: float = stage.tokens or (stage.steps or 0) * stage.rows * processes * nodes * length
    tokens = tokens or (stage.epochs or 0) * size / BYTES_PER_TOKEN or min(4 * size / BYTES_PER_TOKEN, 20 * parameters)
    minutes = stage.minutes or tokens * model.flops_per_token(USUAL_IDS, length) / (60 * rate * nodes)
    # On a GPU the host still holds the weights and a checkpoint on its way to the disk.
    activations = 0 if gpu else 140 * stage.batch_size * length * model.width * model.depth
    return Needs(processes * (2500 + (24 * parameters + activations) / 1e6), 10 + 1.5 * minutes)


def needs(plan: Plan, job: Job, *, gpu: bool) -> Needs:
    """Per node."""
    size = data_bytes(plan, job)
    if job.key not in plan.graph.costs:
        # The data stages stream. Only the search for duplicates and the chats' index grow with their input.
        return Needs(2000 + (size / 1e7 if job.stage in ("split", "chats") else 0), 10 + size / DATA_BYTES_PER_MINUTE)
    model, stage = plan.graph.costs[job.key]
    rate = job.options.get("processes", 1) * (GPU_RATE if gpu else CPU_CORE_RATE * plan.config.cluster.cpus_per_process)
    if stage:
        return _training(job, model, stage, size, rate, gpu=gpu)
    scoring = 2e6 * model.flops_per_token(USUAL_IDS, USUAL_LENGTH) / (60 * rate)
    return Needs(3000 + 12 * model.parameters(USUAL_IDS) / 1e6, 20 + math.ceil(scoring))
