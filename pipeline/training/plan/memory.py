"""Turns a lack of memory into advice that keeps the global batch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pipeline.config.model import ModelSettings
from pipeline.config.training import TrainSettings
from pipeline.errors import UserError
from pipeline.machine import is_out_of_memory

KEYED = False

# Float32 values that a block keeps for its backward pass, per token and unit of width, in the leanest family.
KEPT_PER_WIDTH = 20


def _advice(stage: str, settings: TrainSettings, most_rows: int) -> UserError:
    fitting = [rows for rows in range(1, min(most_rows, settings.batch_size // 2) + 1) if settings.rows % rows == 0]
    if not fitting:
        remedy = "a smaller model" if settings.grad_checkpoint else f"{stage}.grad_checkpoint: true, a smaller model"
        return UserError(
            f"{stage}: out of memory, even for one row at a time. Use {remedy} or a shorter {stage}.seq_len."
        )
    return UserError(
        f"{stage}: out of memory. Set {stage}.batch_size: {fitting[-1]} and {stage}.grad_accum: "
        f"{settings.rows // fitting[-1]}, "
        f"which keep the global batch."
    )


def _host_memory() -> int:
    limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limit = min(limit, int(Path("/sys/fs/cgroup", name).read_text()))
    return limit


def check_host_memory(stage: str, settings: TrainSettings, model: ModelSettings, parameters: int, seq_len: int) -> None:
    """Linux kills a process that fills the memory, with no message. So a batch that cannot fit is refused."""
    per_row = 4 * KEPT_PER_WIDTH * seq_len * model.width * (1 if settings.grad_checkpoint else model.depth)
    # MeZO keeps only the weights and one block's activations, and LoRA no state for the frozen weights.
    per_row = per_row // model.depth if settings.optimizer == "mezo" else per_row
    room = _host_memory() - (4 if settings.lora or settings.optimizer == "mezo" else 16) * parameters
    if settings.batch_size * per_row > room:
        raise _advice(stage, settings, max(1, room // (4 * per_row)) if room > per_row else 0)


@contextmanager
def advising_on_memory(stage: str, settings: TrainSettings) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) and not isinstance(error, UserError):
            raise _advice(stage, settings, settings.batch_size) from None
        raise
