"""The learning rate over a run, as a share of its peak."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class LrSchedule:
    kind: str
    steps: int
    warmup: int
    decay_fraction: float
    floor: float

    def __call__(self, step: float) -> float:
        """For the update that follows `step` finished ones. Neither the first nor the last has rate 0."""
        if step < self.warmup:
            return min(1.0, (step + 1) / self.warmup)
        if self.kind == "cosine":
            height = (1 + math.cos(math.pi * (step - self.warmup) / max(1, self.steps - self.warmup))) / 2
        else:
            start = max(self.warmup, math.floor(self.steps * (1 - self.decay_fraction)))
            height = min(1.0, (self.steps - step) / max(1, self.steps - start))
        return self.floor + (1 - self.floor) * height
