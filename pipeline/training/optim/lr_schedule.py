"""The learning rate over a run, as a share of its peak."""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class LrSchedule:
    kind: str
    steps: int
    warmup: int
    decay_fraction: float
    floor: float
    """The final learning rate as a share of the peak: `min_lr_ratio`."""
    factor: float = 1.0
    """Multiplies the schedule after the warm-up. See `joined`."""

    @property
    def decay_start(self) -> int:
        """The step at which the decay begins. A cosine decays from the warm-up on, so its midpoint is taken."""
        share = 0.5 if self.kind == "cosine" else self.decay_fraction
        return max(self.warmup, math.floor(self.steps * (1 - share)))

    def joined(self, step: int, scale: float) -> "LrSchedule":
        """The schedule for a continued run. If `step` lies in the decay, it is rescaled to give `scale` there."""
        return replace(self, factor=scale / self(step)) if step > self.decay_start else self

    def __call__(self, step: float) -> float:
        """The scale of the learning rate at this step, counted from 0. It is above 0 at the first and the last step."""
        if step < self.warmup:
            return min(1.0, (step + 1) / self.warmup)
        if self.kind == "cosine":
            height = (1 + math.cos(math.pi * (step - self.warmup) / max(1, self.steps - self.warmup))) / 2
        else:
            height = min(1.0, (self.steps - step) / max(1, self.steps - self.decay_start))
        return self.factor * (self.floor + (1 - self.floor) * height)
