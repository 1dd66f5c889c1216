"""The entropy valve: a prompt gets fewer loops if the entropy of its next token is low at the smallest depth."""

import math

from torch import Tensor

from pipeline.models.chimera.settings import ChimeraSettings


def entropy_bits(logits: Tensor) -> Tensor:
    logs = logits.log_softmax(-1)
    return -(logs.exp() * logs).sum(-1) / math.log(2)


def loops_for(bits: float, settings: ChimeraSettings) -> int:
    valve = settings.entropy_valve
    min_loops, max_loops = settings.looping.loop_range
    cutoffs = (valve.threshold_bits / 2, valve.threshold_bits) if isinstance(valve.cutoffs, str) else valve.cutoffs
    return max(min_loops, min(max_loops, 1 + sum(bits >= cutoff for cutoff in cutoffs)))


def terciles(bits_N: Tensor) -> tuple[float, float]:
    low, high = bits_N.quantile(bits_N.new_tensor([1 / 3, 2 / 3])).tolist()
    return round(low, 4), round(high, 4)
