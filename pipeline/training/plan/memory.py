"""Refuses a run that cannot fit the memory, and turns an out-of-memory error into advice on the batch size."""

from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.config.training import TrainSettings
from pipeline.errors import UserError
from pipeline.machine import is_out_of_memory

KEYED = False


def _advice(stage: str, settings: TrainSettings, micro_rows: int) -> UserError:
    fitting = [rows for rows in range(1, micro_rows // 2 + 1) if settings.rows % rows == 0]
    if not fitting:
        remedy = "a smaller model" if settings.grad_checkpoint else f"{stage}.grad_checkpoint: true, a smaller model"
        return UserError(
            f"{stage}: out of memory, even for one sequence at a time. Use {remedy} or a shorter {stage}.seq_len."
        )
    return UserError(
        f"{stage}: out of memory. Set {stage}.batch_size: {fitting[-1]} and {stage}.grad_accum: "
        f"{settings.rows // fitting[-1]}, "
        f"which keep the global batch."
    )


def check_room(stage: str, what: str, needed: float, free: int, remedy: str) -> None:
    """Fails early, since Linux kills a process that fills the memory without a message, and a GPU fails only late."""
    if needed > free:
        raise UserError(
            f"{stage}: out of memory: {what} need at least {needed / 1e9:.3g} GB, and there is room for "
            f"{free / 1e9:.3g} GB. {remedy}"
        )


@contextmanager
def explaining_out_of_memory(stage: str, settings: TrainSettings, micro_rows: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) and not isinstance(error, UserError):
            raise _advice(stage, settings, micro_rows) from None
        raise
