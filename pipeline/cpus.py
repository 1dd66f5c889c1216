"""How many CPUs this process really has. It imports nothing heavy, for the stages without torch."""

import math
import os
from contextlib import suppress
from pathlib import Path


def available_cpus() -> int:
    """What the affinity mask and a container's quota leave. Snakemake takes `--cores` at its word."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files).split())
            if quota > 0:
                cpus = min(cpus, math.ceil(quota / period))
    return cpus
