"""What glibc's `malloc` does with freed memory. On other systems these functions do nothing."""

import ctypes
import gc
import platform

# The options of `mallopt`.
TRIM_THRESHOLD = -1
TOP_PAD = -2
MMAP_THRESHOLD = -3
MMAP_MAX = -4


def _set(options: dict[int, int]) -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    for option, value in options.items():
        libc.mallopt(option, value)
    return libc


def keep_freed_memory() -> None:
    """For training. Big buffers that went back to the kernel would be faulted in again at every step."""
    _set({MMAP_MAX: 0, TRIM_THRESHOLD: 2**31 - 1, TOP_PAD: 2**28})


def return_freed_memory() -> None:
    """For converting a model layer by layer. The holes between the results would double its memory."""
    gc.collect()
    if libc := _set({MMAP_MAX: 2**16, MMAP_THRESHOLD: 2**23, TRIM_THRESHOLD: 2**26, TOP_PAD: 2**20}):
        libc.malloc_trim(0)
