"""Decodes the server's requests in one thread, so that those which arrive together share their forward passes."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from pipeline.generation.batching import decode_in_batches
from pipeline.generation.requests import Request, SequenceState
from pipeline.models.base import LanguageModel

log = logging.getLogger(__name__)

PATIENCE = 0.25
"""For so many seconds a request waits for the running batches to end. Then it starts another, which takes turns."""
MOST_BATCHES = 4


@dataclass(frozen=True)
class Job:
    request: Request
    """Its `on_token` and `on_end` are called in the scheduler's thread."""
    on_end: Callable[[Exception | None], None]
    is_abandoned: Callable[[], bool]
    arrival: float = field(default_factory=time.monotonic)


class _Batch:
    def __init__(self, model: LanguageModel, jobs: list[Job]) -> None:
        self._running = [(job, SequenceState(job.request, model.settings.max_seq_len)) for job in jobs]
        self._steps: Iterator[None] = decode_in_batches(model, [sequence for _, sequence in self._running])

    def step(self) -> bool:
        """Decodes one more token. Returns whether any sequence goes on."""
        failure = None
        try:
            next(self._steps, None)
        except Exception as error:  # Its clients are told, and the server goes on.
            log.exception("decoding failed")
            failure = error
        for job, sequence in self._running:
            if failure or not sequence.remaining:
                job.on_end(failure)
        self._running = [(job, sequence) for job, sequence in self._running if sequence.remaining and not failure]
        return bool(self._running)


class Scheduler:
    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._arrivals: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(torch.get_num_threads(),), daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        self._arrivals.put(job)

    def stop(self) -> None:
        self._arrivals.put(None)
        self._thread.join()

    @torch.inference_mode()
    def _run(self, threads: int) -> None:
        torch.set_num_threads(threads)
        batches: list[_Batch] = []
        waiting: list[Job] = []
        while True:
            while not (batches or waiting) or not self._arrivals.empty():
                if (job := self._arrivals.get()) is None:
                    return
                waiting.append(job)
            is_overdue = bool(waiting) and time.monotonic() - waiting[0].arrival > PATIENCE
            if not batches or (is_overdue and len(batches) < MOST_BATCHES):
                batches.append(_Batch(self._model, [job for job in waiting if not job.is_abandoned()]))
                waiting = []
            batches = [batch for batch in batches if batch.step()]
