"""How sure a model is of an answer, and the calibration that makes this the chance that the answer is right."""

import math
from collections.abc import Sequence

import numpy as np

from pipeline.config.answers import AnswerFormat, Calibration

LARGEST_LOGIT = 15.0
"""Float32 cannot tell a probability that is closer to 1 from 1."""
SLOPE_SPREAD = 0.15
INTERCEPT_SPREAD = 0.5
"""The standard deviations of a prior around no calibration, so that a few validation chats change little.

They are about those of the best values for models of BANKING77 and SNIPS, on splits of their training files.
"""


def _logit(log_probability: float) -> float:
    log_rest = math.log(max(-math.expm1(min(log_probability, 0)), math.exp(-LARGEST_LOGIT)))
    return max(log_probability - log_rest, -LARGEST_LOGIT)


def confidence(token_log_probs: Sequence[float], answers: AnswerFormat) -> float:
    """For a label or JSON, its calibrated probability among all allowed answers.

    Free text has many right wordings and no calibration, so it gets the geometric mean of its tokens' probabilities.
    """
    if not token_log_probs:
        return 0.0
    if not answers.is_structured:
        return math.exp(sum(token_log_probs) / len(token_log_probs))
    calibration = answers.calibration
    return (1 + math.tanh((calibration.slope * _logit(sum(token_log_probs)) + calibration.intercept) / 2)) / 2


def fit_calibration(log_probabilities: Sequence[float], are_right: Sequence[bool]) -> Calibration:
    """A logistic regression of whether an answer was right on the logit of its probability."""
    from scipy.optimize import minimize

    logits_N = np.array(list(map(_logit, log_probabilities)))
    signs_N = np.where(are_right, 1.0, -1.0)

    def loss(values: Sequence[float]) -> float:
        slope, intercept = values
        surprise = np.logaddexp(0, -signs_N * (slope * logits_N + intercept)).sum()
        return float(surprise + (((slope - 1) / SLOPE_SPREAD) ** 2 + (intercept / INTERCEPT_SPREAD) ** 2) / 2)

    slope, intercept = minimize(loss, [1.0, 0.0], bounds=[(0.05, None), (None, None)]).x
    return Calibration(round(float(slope), 4), round(float(intercept), 4))
