"""Loss scaling (Micikevicius et al., 2018), which keeps small gradients from rounding to 0 in fp16."""

import math

import torch

FIRST = 2.0**16
GROWTH_STEPS = 1000


class LossScale:
    def __init__(self) -> None:
        self._value = torch.tensor(FIRST)
        self._good_steps = torch.tensor(0)
        self.state = {"loss_scale/value": self._value, "loss_scale/good_steps": self._good_steps}

    @property
    def value(self) -> float:
        return float(self._value)

    def update_and_retry(self, gradient_norm: float) -> bool:
        """Returns whether to repeat the step, at half the scale. An overflow at scale 1 means that the run diverged."""
        if not math.isfinite(gradient_norm) and self.value > 1:
            self._value /= 2
            self._good_steps.zero_()
            return True
        self._good_steps += 1
        if self._good_steps == GROWTH_STEPS:
            self._value *= 2
            self._good_steps.zero_()
        return False
