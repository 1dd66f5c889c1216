"""Finds out whether jobs run locally or on a cluster, and decides their threads, GPUs, memory and time."""

import os
import sys
from collections.abc import Callable
from typing import Any

from pipeline.engine.jobs import gpus
from pipeline.engine.jobs.runner import OWN_STEP_VARIABLE
from pipeline.engine.planning.declarations import Pipeline
from pipeline.engine.planning.plan import Plan
from pipeline.engine.snakemake import cluster
from pipeline.errors import UserError
from pipeline.store.jobs import Job

ALL_CORES = 64


class Placement:
    """Snakemake knows its executor only after it has read the Snakefile. It has none for --dag or --report."""

    def __init__(self, pipeline: Pipeline, workflow: Any, say: Callable[[str], None]) -> None:
        self._stages = pipeline.stages
        self._workflow = workflow
        self._say = say
        self._surveyed: set[str] = set()
        self.conda = any(method.name == "CONDA" for method in workflow.deployment_settings.deployment_method)

    @property
    def schedules(self) -> bool:
        """True in the main process of a run or a dry run. False in a cluster job, which reads the Snakefile again."""
        return bool(self._workflow.is_main_process and self._workflow.executor_plugin)

    @property
    def executes(self) -> bool:
        return self.schedules and not self._workflow.dryrun

    @property
    def _on_slurm(self) -> bool:
        if not self._workflow.is_main_process:
            return "SLURM_JOB_ID" in os.environ
        return getattr(self._workflow.executor_plugin, "name", None) == "slurm"

    @property
    def on_cluster(self) -> bool:
        return bool(self._on_slurm or self._workflow.non_local_exec or self._workflow.remote_exec)

    def survey(self, device: str) -> gpus.Survey | None:
        """Counts the local GPUs and registers them as a resource. None unless jobs will run here, with this Python."""
        if not self.executes or self.on_cluster or self.conda or device in ("cpu", "jax:cpu"):
            return None
        found = gpus.survey(device)
        if device not in self._surveyed:
            self._surveyed.add(device)
            if found.notice:
                self._say(found.notice)
            if found.count and self._workflow.global_resources.get(gpus.RESOURCE).value is None:
                self._workflow.register_resource(gpus.RESOURCE, found.count)
        return found

    def _local_gpus(self, plan: Plan, job: Job) -> gpus.Survey | None:
        if not self._stages[job.stage].gpu or job.key not in plan.pending or job.options.get("nodes", 1) > 1:
            return None
        device = job.options["device"]
        found = None if device.startswith("jax:") and job.settings.get("backend") != "jax" else self.survey(device)
        return found if found and found.count else None

    def check(self, plan: Plan, job: Job) -> None:
        if job.options.get("nodes", 1) > 1 and self.executes and not (self._on_slurm or "SLURM_JOB_ID" in os.environ):
            raise UserError("nodes: training on several nodes needs a Slurm allocation. Add --profile profiles/slurm.")
        model = plan.variant_of(job).setup.model if self._stages[job.stage].trains else None
        if model and model.needs_linux and sys.platform != "linux" and not self.on_cluster:
            raise UserError(f"model.arch: {model.arch} trains only on Linux. {model.needs_linux}")
        found = self._local_gpus(plan, job)
        if found and found.count < (processes := job.options.get("processes", 1)):
            raise UserError(
                f"processes: {processes} need one {found.kind} device each, but this machine has {found.count}"
            )

    def variables(self, plan: Plan, job: Job) -> dict[str, str]:
        """The environment variables that tell a job where it runs."""
        if self._stages[job.stage].trains and self._on_slurm:
            return {OWN_STEP_VARIABLE: "1"}
        found = self._local_gpus(plan, job)
        claim = found.claim(job.options["device"], job.options.get("processes", 1)) if found else None
        return {gpus.CLAIM_VARIABLE: claim} if claim else {}

    def threads(self, plan: Plan, job: Job) -> int:
        """`ALL_CORES` stands for all: Snakemake caps it at --cores, and `workflow.cores` is unset under --dag."""
        declared = self._stages[job.stage].threads
        if threads := declared(job) if callable(declared) else declared:
            return threads
        processes: int = job.options.get("processes", 1)
        if self.on_cluster:
            return plan.config.cluster.cpus_per_process * processes
        if found := self._local_gpus(plan, job):
            return max(1, min(ALL_CORES, int(self._workflow.cores) * processes // found.count))
        return ALL_CORES

    def request(self, plan: Plan, job: Job, attempt: int) -> dict[str, Any]:
        if self.on_cluster:
            return cluster.request(plan, job, attempt, on_slurm=self._on_slurm)
        on_gpu = self._local_gpus(plan, job) is not None
        asked = {"mem_mb": cluster.needs(plan, job, attempt, on_gpu=on_gpu).megabytes}
        return asked | ({gpus.RESOURCE: job.options.get("processes", 1)} if on_gpu else {})
