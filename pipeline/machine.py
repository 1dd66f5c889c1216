"""Facts about the machine that need no torch: usable CPUs, its memory, and errors for a lack of memory or disk."""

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
DISK_FULL = "the disk is full. Free some space (see `snakelm prune`), then repeat the command to resume."


def available_cpus() -> int:
    """The CPUs that the affinity mask and a container's quota allow. Snakemake doesn't check `--cores` against them."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files).split())
            if quota > 0:
                cpus = min(cpus, math.ceil(quota / period))
    return cpus


def cache_folder() -> Path:
    """The folder for compiled code, which can be deleted at any time."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "snakelm")


def is_out_of_memory(error: BaseException) -> bool:
    """Matches the message, since each library raises its own exception type for this."""
    words = r"out of memory|(can't|cannot) allocate memory|not enough memory|bad_alloc"
    return isinstance(error, MemoryError) or bool(re.search(words, str(error), re.IGNORECASE))


def is_disk_full(error: BaseException | str) -> bool:
    """Matches the operating system's message, since libraries wrap the error in their own exception types."""
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))


def peak_memory() -> int:
    """This process's peak memory in bytes. On Linux `getrusage` would include the parent's memory at the fork."""
    with suppress(OSError):
        if found := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
            return 1024 * int(found[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def host_memory() -> int:
    """The machine's memory in bytes, or the container's limit if that is lower."""
    limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limit = min(limit, int(Path("/sys/fs/cgroup", name).read_text()))
    return limit
