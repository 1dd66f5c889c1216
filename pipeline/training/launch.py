"""Starts the processes of a training job, and calls the stage's `run` in each.

A job of one process runs right here. Otherwise torchrun starts a node's workers, and srun one torchrun on each node.
"""

import gc
import logging
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.engine.jobs.gpus import claim_gpus
from pipeline.engine.jobs.job_output import forget_failure, log_only_errors, record_failure
from pipeline.engine.jobs.planned_code import planned_code
from pipeline.engine.jobs.runner import OWN_STEP_VARIABLE, CommandLine, run_job, task_of
from pipeline.engine.planning.declarations import Stage, Task
from pipeline.errors import StoppedError, UserError
from pipeline.store.jobs import Job
from pipeline.training.backends.registry import compile_native_step
from pipeline.training.clock import note_start

if TYPE_CHECKING:
    from pipeline.devices.distributed import Distributed

KEYED = False  # This module cannot change a job's result, so its code is not in the job's key.

log = logging.getLogger(__name__)

RENDEZVOUS_VARIABLE = "SNAKELM_RENDEZVOUS"
SECONDS_TO_SAVE = 600


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _exec_srun(job: Job, arguments: Sequence[str], threads: int) -> None:
    """Replaces this process with srun, which runs the same command once on each node.

    Even a job of one node needs srun, since Slurm signals the approaching time limit only to job steps.
    """
    nodes = job.options["nodes"]
    if "SLURM_JOB_ID" not in os.environ:
        raise UserError(f"nodes: {nodes} needs a Slurm allocation. Add --profile profiles/slurm.")
    head = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    os.environ[RENDEZVOUS_VARIABLE] = os.environ.get("MASTER_ADDR", head) + f":{_free_port()}"
    cpus = [f"--cpus-per-task={threads}"] if OWN_STEP_VARIABLE in os.environ else []
    layout = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", *cpus, "--kill-on-bad-exit"]
    os.execvp("srun", ["srun", *layout, sys.executable, "-P", "-m", *arguments])


def _use_local_compile_caches(job: Job) -> None:
    """Puts the compilers' caches on this node: nodes differ in their CPUs, and locks on a shared home can fail."""
    folder = Path(tempfile.gettempdir(), f"snakelm-{os.getuid()}-{job.key}")
    folder.mkdir(mode=0o700, exist_ok=True)
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(folder / "compiled"))
    os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))


def _torchrun(job: Job, arguments: Sequence[str]) -> int:
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    rendezvous = ["--standalone", "--local-addr=127.0.0.1"]
    if (nodes := job.options["nodes"]) > 1:
        host, _, port = os.environ[RENDEZVOUS_VARIABLE].rpartition(":")
        rendezvous = [f"--nnodes={nodes}", f"--node-rank={os.environ['SLURM_NODEID']}"]
        rendezvous += [f"--master-addr={host}", f"--master-port={port}"]
    signals = "--signals-to-handle=SIGTERM,SIGINT,SIGUSR1"
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(SECONDS_TO_SAVE))  # torch 2.11 always allows 30 s.
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Or torchrun warns. Each worker sets its own count.
    try:
        processes = f"--nproc-per-node={job.options['processes']}"
        run.run(
            run.parse_args([*rendezvous, signals, processes, "--no-python", sys.executable, "-P", "-m", *arguments])
        )
    except (ChildFailedError, SignalException):
        return 1  # The workers have said why.
    return 0


def _launch_workers(job: Job, arguments: Sequence[str], threads: int) -> int | None:
    """Starts the job's workers and returns their exit status, or None if this process is the only one and trains.

    `arguments` are the stage's module and its command line.
    """
    if RENDEZVOUS_VARIABLE in os.environ:  # srun started this process.
        _use_local_compile_caches(job)
    elif job.options["nodes"] > 1 or OWN_STEP_VARIABLE in os.environ:
        _exec_srun(job, arguments, threads)
    return _torchrun(job, arguments) if job.options["processes"] * job.options["nodes"] > 1 else None


def _requeue() -> None:
    """Slurm then runs the same job again, and Snakemake sees one long job. If it refuses, Snakemake retries."""
    log.info("the time limit is near, so the job goes back into the queue")
    subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]], check=False)


def _run_main_process(stage: Stage, command: CommandLine, distributed: "Distributed") -> int:
    """Runs the job on rank 0, the only process that writes to the store.

    The other ranks wait for one broadcast: True if the job trains, False if it reuses a result or fails before that.
    """
    is_training = False

    def run_on_all_ranks(task: Task[Any]) -> dict[str, Any]:
        nonlocal is_training
        distributed.broadcast(True)
        is_training = True
        return stage.run(task)

    error = run_job(replace(stage, run=run_on_all_ranks), command)
    if not is_training:
        distributed.broadcast(False)
    if isinstance(error, StoppedError) and error.signal_name == "SIGUSR1" and OWN_STEP_VARIABLE in os.environ:
        _requeue()
    return 1 if error else 0


def _run_other_process(stage: Stage, command: CommandLine, distributed: "Distributed") -> int:
    job, entry = command.read()
    log_only_errors(distributed.rank, entry)
    is_training = distributed.broadcast(False)  # Receives rank 0's value.
    if is_training:
        with planned_code(job), suppress(StoppedError):  # The main process reports a stop, once it has saved.
            stage.run(task_of(stage, job, entry, command.threads))
    return 0


def main(stage: Stage) -> int:
    """The entry point of a training stage's module. Returns the exit status."""
    claim_gpus()
    note_start()
    command = CommandLine.parse(stage)
    job, entry = command.read()
    try:
        if "TORCHELASTIC_RUN_ID" not in os.environ:  # This is not one of torchrun's workers.
            entry.folder.mkdir(parents=True, exist_ok=True)
            forget_failure(entry)
            status = _launch_workers(job, [job.modules[0], *command.argv], command.threads)
            if status is not None:
                return status
        compile_native_step(job)
        gc.disable()  # The import makes many objects and little garbage.
        from pipeline.devices.distributed import Distributed

        gc.freeze()
        gc.enable()
        distributed = Distributed.join()
        if distributed.is_main:
            return _run_main_process(stage, command, distributed)
        return _run_other_process(stage, command, distributed)
    except (Exception, KeyboardInterrupt) as error:
        record_failure(entry, error)
        return 1
