"""What each job asks Slurm for, and when a job that ended early is submitted again."""

import math
import subprocess
from functools import cache
from typing import Any

from pipeline.config.training import STAGES
from pipeline.planning.estimates import needs
from pipeline.planning.plan import Plan
from pipeline.store.jobs import Job

RESOURCES = ["mem_mb", "runtime", "slurm_account", "slurm_partition", "gres"]
RESOURCES += ["nodes", "tasks", "tasks_per_gpu", "mpi", "slurm_extra"]
GPU_STAGES = (*STAGES, "reference", "evaluate", "benchmark")
GROWTH, MOST_GROWTH = 1.5, 4
MOST_FRUITLESS = 3


@cache
def _has_gpus(partition: str | None) -> bool:
    """The login node has none, so Slurm is asked."""
    command = ["sinfo", "--noheader", "--format=%G", *([f"--partition={partition}"] if partition else [])]
    try:
        return "gpu" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return True


def _takes_gpus(plan: Plan, job: Job) -> bool:
    device, cluster = job.options.get("device", "cpu") if job.stage in GPU_STAGES else "cpu", plan.config.cluster
    if device == "auto":
        return _has_gpus(cluster.gpu_partition or cluster.partition)
    return device.startswith(("cuda", "xpu")) or (device == "jax:gpu" and job.stage in STAGES)


def request(plan: Plan, job: Job, attempt: int, *, on_slurm: bool) -> dict[str, Any]:
    cluster, gpu = plan.config.cluster, on_slurm and _takes_gpus(plan, job)
    needed, growth = needs(plan, job, gpu=gpu), GROWTH ** min(attempt - 1, MOST_GROWTH)
    asked: dict[str, Any] = {
        # A job that got on was not short of memory, and a long run must not outgrow its nodes.
        "mem_mb": math.ceil(needed.megabytes * GROWTH ** min(_fruitless.get(job.key, 0), MOST_GROWTH)),
        "runtime": min(cluster.max_minutes, math.ceil(needed.minutes * growth)),
        "slurm_account": cluster.account,
        "slurm_partition": (gpu and cluster.gpu_partition) or cluster.partition,
    }
    if gpu:
        # The plugin's `gpu` resource counts for the whole job, and can start a task for each GPU. This is per node.
        count = job.options.get("processes", 1)
        asked |= {"gres": ":".join(filter(None, ("gpu", cluster.gpu_type, str(count)))), "tasks_per_gpu": 0}
    if job.stage in STAGES:
        # With any `mpi` resource the plugin starts no srun. The stage starts its own, with one launcher per node.
        asked |= {"mpi": 0, "nodes": job.options["nodes"], "tasks": job.options["nodes"]}
        asked["slurm_extra"] = f"--ntasks-per-node=1 --signal=USR1@{cluster.warning_seconds}"
    return asked


_fruitless: dict[str, int] = {}
"""By job key: the attempts that ended without a new checkpoint."""


def resubmit_while_progressing(plan: Plan) -> None:
    """Snakemake's `retries` is one number per rule. Its scheduler reads it through this property, once per failure."""
    from snakemake.jobs import Job as Scheduled

    def saved_step(job: Job) -> str:
        return max((path.name[:14] for path in plan.entry(job).work.glob("checkpoints/step-*")), default="")

    reached, in_a_row = {key: saved_step(job) for key, job in plan.graph.jobs.items()}, dict[str, int]()

    def restart_times(scheduled: Any) -> int:
        job = plan.graph.jobs.get(scheduled.wildcards.get("key"))
        if job is None or plan.entry(job).hopeless.exists():
            return int(scheduled.rule.restart_times or 0)
        before, reached[job.key] = reached[job.key], saved_step(job)
        stuck = reached[job.key] <= before
        _fruitless[job.key] = _fruitless.get(job.key, 0) + stuck
        in_a_row[job.key] = in_a_row.get(job.key, 0) + 1 if stuck else 0
        return int(scheduled.attempt if in_a_row[job.key] < MOST_FRUITLESS else scheduled.rule.restart_times or 0)

    Scheduled.restart_times = property(restart_times)
