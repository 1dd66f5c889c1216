"""The CPUs that this process really has, and its memory. It serves the stages without torch too."""

import errno
import math
import os
import re
import resource
import sys
from contextlib import suppress
from pathlib import Path

KEYED = False

OUT_OF_MEMORY = "out of memory. Use a smaller model, or a machine with more memory."
DISK_FULL = "the disk is full. Free some space (see `snakelm prune`), then repeat the command to go on."


def available_cpus() -> int:
    """What the affinity mask and a container's quota leave. Snakemake takes `--cores` at its word."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files).split())
            if quota > 0:
                cpus = min(cpus, math.ceil(quota / period))
    return cpus


def cache_folder() -> Path:
    """For what is compiled, and can be made again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "snakelm")


def is_out_of_memory(error: BaseException) -> bool:
    """Each library wraps the system's refusal in a type of its own."""
    words = r"out of memory|(can't|cannot) allocate memory|not enough memory|bad_alloc"
    return isinstance(error, MemoryError) or bool(re.search(words, str(error), re.IGNORECASE))


def is_disk_full(error: BaseException | str) -> bool:
    """By the system's own words, since libraries wrap its error in their own types."""
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))


def peak_memory() -> int:
    """Bytes. On Linux `getrusage` would count what the parent held when it started this process."""
    with suppress(OSError):
        if found := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
            return 1024 * int(found[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
