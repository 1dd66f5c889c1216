"""Shares this machine's GPUs among local jobs. Snakemake limits how many are in use; file locks assign them."""

import atexit
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache

from filelock import FileLock, Timeout

from pipeline.errors import UserError
from pipeline.store.code import python_path
from pipeline.store.hashing import hash_value
from pipeline.store.jobs import SCRATCH

RESOURCE = "gpus"
CLAIM_VARIABLE = "SNAKELM_GPUS"
VISIBLE = {"cuda": "CUDA_VISIBLE_DEVICES", "xpu": "ZE_AFFINITY_MASK"}


@dataclass(frozen=True)
class Survey:
    """The kind of device that `device:` resolves to on this machine, and the number of such GPUs."""

    kind: str
    count: int
    notice: str | None

    def claim(self, device: str, wanted: int) -> str | None:
        """The value of `CLAIM_VARIABLE` for a job that needs `wanted` GPUs. None if there is nothing to choose."""
        if self.kind not in VISIBLE or self.count < 2:
            return None
        variable = VISIBLE[self.kind]
        names = os.environ[variable].split(",") if os.environ.get(variable) else list(map(str, range(self.count)))
        if index := device.partition(":")[2]:
            return json.dumps({"variable": None, "names": [names[int(index)]], "wanted": 1})
        return json.dumps({"variable": variable, "names": names[: self.count], "wanted": wanted})


@cache
def survey(device: str) -> Survey:
    """Raises `UserError` for a device that is absent or unusable. torch is imported in a process of its own."""
    command = [sys.executable, "-P", "-m", "pipeline.devices.survey", device]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": python_path()}, capture_output=True, text=True, check=False
    )
    if done.returncode:
        reason = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
        raise UserError(f"device: looking for '{device}' failed ({reason}). `snakelm doctor` says more.")
    found = json.loads(done.stdout.splitlines()[-1])
    if "error" in found:
        raise UserError(found["error"])
    return Survey(**found)


def _lock_gpus(names: list[str], wanted: int) -> list[str] | None:
    """Locks `wanted` of the GPUs until this process ends, and returns them. None if too few are free."""
    with ExitStack() as held:
        taken: list[str] = []
        for name in names:
            lock = FileLock(SCRATCH / "gpus" / hash_value([socket.gethostname(), name])[:16], thread_local=False)
            with suppress(Timeout):
                held.enter_context(lock.acquire(blocking=False))
                taken.append(name)
            if len(taken) == wanted:
                atexit.register(held.pop_all().close)
                return taken
    return None


def claim_gpus() -> None:
    """Waits for free GPUs, and hides all others from this process and its children. Call it before importing torch."""
    if CLAIM_VARIABLE not in os.environ:
        return
    claim = json.loads(os.environ.pop(CLAIM_VARIABLE))
    while not (taken := _lock_gpus(claim["names"], claim["wanted"])):
        time.sleep(0.5)
    if claim["variable"]:
        os.environ[claim["variable"]] = ",".join(taken)
