"""The reward functions, built in and the user's own. A model's answer is only ever read as text, never run."""

import inspect
import json
import math
import traceback
from collections.abc import Callable, Collection
from copy import deepcopy
from functools import partial
from typing import Any, NoReturn

from jsonschema.validators import validator_for
from referencing import Registry

from pipeline.config.own_code import is_own, load_object
from pipeline.config.rl import AnsweringSettings
from pipeline.errors import UserError
from pipeline.rl.final_number import final_number
from pipeline.rl.matching import Expected, exact, number
from pipeline.rl.problems import Problem

Reward = Callable[[Problem, str, bool], Any]
"""It takes a problem, the model's answer, and whether that ended with a stop token."""


def unfit(problem: Problem, rewards: Collection[str]) -> str | None:
    """Why these rewards cannot judge answers to this problem, or None if they can."""
    if not problem.prompt.strip():
        return "without a prompt"
    if not problem.accepted and not {"exact", "number"}.isdisjoint(rewards):
        return "without an answer"
    if "number" in rewards and all(final_number(right) is None for right in problem.accepted):
        return "without a number in the answer"
    return None


def _matching(matches: Callable[[str, Expected], int]) -> Reward:
    return lambda problem, answer, ended: ended and matches(answer, problem.accepted)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _json(validator: Any, problem: Problem, answer: str, ended: bool) -> bool:
    try:
        value = json.loads(answer, parse_constant=_refuse_constant)
    except (ValueError, RecursionError):
        return False
    return ended and validator.is_valid(value)


def _own(name: str) -> Reward:
    """Wraps a user's function. That gets the prompt, the answer, and as keywords the columns that it names."""
    try:
        function = load_object(name)
        parameters = list(inspect.signature(function).parameters.values())
    except (LookupError, TypeError) as error:
        raise UserError(f"rl.reward: {name}: {error}") from None
    if function in (exact, number):
        return _matching(function)
    takes_all = any(one.kind == one.VAR_KEYWORD for one in parameters)
    names = [one.name for one in parameters]

    def reward(problem: Problem, answer: str, ended: bool) -> Any:
        columns = {key.lower() if key.lower() in names else key: value for key, value in problem.record.items()}
        known = columns | {"expected": problem.expected, "messages": problem.chat["messages"], "ended": ended}
        given = {key: value for key, value in known.items() if key not in names[:2] and (takes_all or key in names)}
        return function(problem.prompt, answer, **deepcopy(given))

    return reward


class Rewards:
    def __init__(self, settings: AnsweringSettings) -> None:
        schema = settings.json_schema or {}
        # With an empty registry, a `$ref` fetches nothing.
        validator = validator_for(schema)(schema, registry=Registry())
        built_in: dict[str, Reward] = {
            "exact": _matching(exact),
            "number": _matching(number),
            "json": partial(_json, validator),
        }
        self._weights = settings.reward
        self._rewards = {name: _own(name) if is_own(name) else built_in[name] for name in settings.reward}
        self.full_marks = sum(weight for weight in self._weights.values() if weight > 0)
        """The total of a perfect answer: 1 from each reward, and 0 from each that has a negative weight."""

    def _one(self, name: str, problem: Problem, answer: str, ended: bool) -> float:
        where = f"{problem.origin}: rl.reward: {name}"
        try:
            value = self._rewards[name](problem, answer, ended)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            line = "" if frame.filename == __file__ else f" in {frame.filename}:{frame.lineno}"
            raise UserError(
                f"{where} raised {type(error).__name__}{line}: {error}. The model's answer was {answer[:200]!r}."
            ) from None
        try:
            if math.isfinite(value):
                return float(value)
        except (TypeError, ValueError, OverflowError):
            pass
        raise UserError(f"{where} must return a finite number, and returned {value!r:.80} for {answer[:200]!r}.")

    def parts(self, problem: Problem, answer: str, ended: bool) -> dict[str, float]:
        """The value of each reward function by its name, before its weight."""
        return {name: self._one(name, problem, answer, ended) for name in self._rewards}

    def total(self, parts: dict[str, float]) -> float:
        return sum(self._weights[name] * value for name, value in parts.items())

    def is_full(self, total: float) -> bool:
        return total >= self.full_marks or math.isclose(total, self.full_marks)
