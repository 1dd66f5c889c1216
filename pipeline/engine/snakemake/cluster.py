"""Computes the resources that each job requests from a cluster."""

import math
import subprocess
from functools import cache
from typing import Any

from pipeline.engine.jobs import gpus
from pipeline.engine.planning.declarations import Resources
from pipeline.engine.planning.plan import Plan
from pipeline.store.jobs import Job

RESOURCES = ["mem_mb", "runtime", gpus.RESOURCE, "slurm_account", "slurm_partition", "gres"]
RESOURCES += ["nodes", "tasks", "tasks_per_gpu", "mpi", "slurm_extra"]
# A retry follows a crash or a kill, so it asks for more. A job that only ran out of time requeues itself.
GROWTH = 1.5
MAX_GROWTH_STEPS = 4


@cache
def _has_gpus(partition: str | None) -> bool:
    """Asks Slurm, since the login node itself may have no GPU. If Slurm doesn't answer, assumes that it has."""
    command = ["sinfo", "--noheader", "--format=%G", *([f"--partition={partition}"] if partition else [])]
    try:
        return "gpu" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return True


def _takes_gpus(plan: Plan, job: Job) -> bool:
    if not plan.pipeline.stages[job.stage].gpu:
        return False
    device = job.options["device"]
    if device == "auto":
        return _has_gpus(plan.config.cluster.gpu_partition or plan.config.cluster.partition)
    return device.startswith(("cuda", "xpu")) or (device == "jax:gpu" and job.settings.get("backend") == "jax")


def needs(plan: Plan, job: Job, attempt: int, *, on_gpu: bool) -> Resources:
    """The stage's estimate of memory and time, increased for each retry."""
    estimate = plan.pipeline.stages[job.stage].estimate(job, plan.variant_of(job), on_gpu)
    return Resources(*(math.ceil(amount * GROWTH ** min(attempt - 1, MAX_GROWTH_STEPS)) for amount in estimate))


def request(plan: Plan, job: Job, attempt: int, *, on_slurm: bool) -> dict[str, Any]:
    stage = plan.pipeline.stages[job.stage]
    cluster = plan.config.cluster
    gpu = _takes_gpus(plan, job)
    count = job.options.get("processes", 1)
    megabytes, minutes = needs(plan, job, attempt, on_gpu=gpu)
    asked: dict[str, Any] = {"mem_mb": megabytes, "runtime": min(cluster.max_minutes, minutes)}
    if not on_slurm:
        return asked | {gpus.RESOURCE: count if gpu else 0}
    asked["slurm_account"] = cluster.account
    asked["slurm_partition"] = (gpu and cluster.gpu_partition) or cluster.partition
    if gpu:
        # `gres` is per node. The plugin's `gpu` resource is per job, and can start one task for each GPU.
        asked |= {"gres": ":".join(filter(None, ("gpu", cluster.gpu_type, str(count)))), "tasks_per_gpu": 0}
    if stage.trains:
        # With any `mpi` resource the plugin starts no srun. The stage starts its own, with one launcher per node.
        asked |= {"mpi": 0, "nodes": job.options["nodes"], "tasks": job.options["nodes"]}
        asked["slurm_extra"] = f"--ntasks-per-node=1 --signal=USR1@{cluster.warning_seconds} --open-mode=append"
    return asked
