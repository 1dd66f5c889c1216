"""Decodes the server's requests in one thread, so that those which arrive together share their forward passes."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from pipeline.generation.batching import decode_in_batches
from pipeline.generation.continuous import ContinuousDecoder, continuous_forward
from pipeline.generation.decoding import run_decoder
from pipeline.generation.requests import Request, SequenceState
from pipeline.models.base import LanguageModel
from pipeline.models.native.decoding import NativeForward

log = logging.getLogger(__name__)

PATIENCE = 0.25
"""A request that cannot join a running batch waits so many seconds. Then it starts another, and they take turns."""
MOST_BATCHES = 4


@dataclass(frozen=True)
class Job:
    request: Request
    """Its `on_token` and `on_end` are called in the scheduler's thread."""
    on_end: Callable[[Exception | None], None]
    is_abandoned: Callable[[], bool]
    arrival: float = field(default_factory=time.monotonic)


class _Batch:
    """Decodes the jobs that it is first given, with any model."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._running: list[tuple[Job, SequenceState]] = []
        self._steps: Iterator[None] = iter(())

    def admit(self, jobs: list[Job]) -> list[Job]:
        """Returns those that must go on waiting."""
        if self._running:
            return jobs
        self._running = [(job, SequenceState(job.request, self._model.settings.max_seq_len)) for job in jobs]
        self._steps = decode_in_batches(self._model, [sequence for _, sequence in self._running])
        return []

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


class _ContinuousBatch(_Batch):
    """Takes further jobs while it runs."""

    def __init__(self, model: LanguageModel, forward: NativeForward) -> None:
        super().__init__(model)
        self._decoder = ContinuousDecoder(forward)
        self._steps = run_decoder(forward, self._decoder)

    def admit(self, jobs: list[Job]) -> list[Job]:
        for index, job in enumerate(jobs):
            sequence = SequenceState(job.request, self._model.settings.max_seq_len)
            if sequence.remaining and not self._decoder.admit(sequence):
                return jobs[index:]
            self._running.append((job, sequence))
        return []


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

    def _new_batch(self, batches: list[_Batch], waiting: list[Job]) -> _Batch | None:
        """A batch for jobs that no running one has taken, or None if they are to wait."""
        if len(batches) >= MOST_BATCHES:
            return None
        if not batches and len(waiting) == 1:  # Alone, a chat can reuse the cache of its last turn.
            return _Batch(self._model)
        if forward := continuous_forward(self._model):
            return _ContinuousBatch(self._model, forward)
        is_overdue = time.monotonic() - waiting[0].arrival > PATIENCE
        return _Batch(self._model) if is_overdue or not batches else None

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
            waiting = [job for job in waiting if not job.is_abandoned()]
            for batch in batches:
                waiting = batch.admit(waiting)
            if waiting and (new := self._new_batch(batches, waiting)):
                waiting = new.admit(waiting)
                batches.append(new)
            batches = [batch for batch in batches if batch.step()]
