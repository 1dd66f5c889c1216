"""Starts the processes of a training job: srun starts one launcher per node, and torchrun that node's workers."""

import os
import socket
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pipeline.errors import UserError
from pipeline.store.jobs import OWN_STEP_VARIABLE, Job

RENDEZVOUS_VARIABLE = "SNAKELM_RENDEZVOUS"
SECONDS_TO_SAVE = 600


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _become_srun(job: Job, arguments: Sequence[str], threads: int) -> None:
    """Slurm's warning before the time limit reaches only job steps, so even one node trains in one."""
    nodes = job.options["nodes"]
    if "SLURM_JOB_ID" not in os.environ:
        raise UserError(f"nodes: {nodes} needs a Slurm allocation. Add --profile profiles/slurm.")
    head = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    os.environ[RENDEZVOUS_VARIABLE] = os.environ.get("MASTER_ADDR", head) + f":{_free_port()}"
    cpus = [f"--cpus-per-task={threads}"] if OWN_STEP_VARIABLE in os.environ else []
    layout = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", *cpus, "--kill-on-bad-exit"]
    os.execvp("srun", ["srun", *layout, sys.executable, "-P", "-m", *arguments])


def _private_caches(job: Job) -> None:
    """Nodes differ in their CPUs, and locks on a shared home are unreliable. So each job compiles on its own node."""
    folder = Path(tempfile.gettempdir(), f"snakelm-{os.getuid()}-{job.key}")
    folder.mkdir(mode=0o700, exist_ok=True)
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(folder / "compiled"))
    os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))


def _torchrun(job: Job, arguments: Sequence[str]) -> int:
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    meeting = ["--standalone", "--local-addr=127.0.0.1"]
    if (nodes := job.options["nodes"]) > 1:
        host, _, port = os.environ[RENDEZVOUS_VARIABLE].rpartition(":")
        meeting = [f"--nnodes={nodes}", f"--node-rank={os.environ['SLURM_NODEID']}"]
        meeting += [f"--master-addr={host}", f"--master-port={port}"]
    signals = ["--signals-to-handle=SIGTERM,SIGINT,SIGUSR1", f"--shutdown-timeout={SECONDS_TO_SAVE}"]
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Or torchrun warns. Each worker sets its own count.
    try:
        processes = f"--nproc-per-node={job.options['processes']}"
        run.run(run.parse_args([*meeting, *signals, processes, "--no-python", sys.executable, "-P", "-m", *arguments]))
    except (ChildFailedError, SignalException):
        return 1  # The workers have said why.
    return 0


def launch(job: Job, arguments: Sequence[str], threads: int) -> int | None:
    """`arguments` are the stage's module and its command line. Returns None in a process that should train."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return None
    if RENDEZVOUS_VARIABLE in os.environ:
        _private_caches(job)
    elif job.options["nodes"] > 1 or OWN_STEP_VARIABLE in os.environ:
        _become_srun(job, arguments, threads)
    return _torchrun(job, arguments) if job.options["processes"] * job.options["nodes"] > 1 else None
