"""Reads the next batch while the device works on the current one."""

from concurrent.futures import Future, ThreadPoolExecutor

from pipeline.data.batch import Batch
from pipeline.data.batches import Batches

KEYED = False


class Prefetcher:
    """Returns `Batches.batch(step)`, and starts to read the batch of `step + 1` in a thread."""

    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[Batch]] = {}

    def batch(self, step: int) -> Batch:
        read = self._ahead.get(step) or self._reader.submit(self._batches.read, step)
        self._ahead = {step + 1: self._reader.submit(self._batches.read, step + 1)}
        return self._batches.batch(step, read.result())

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
