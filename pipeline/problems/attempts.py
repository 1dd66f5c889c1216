"""A model's answers to problems, with their rewards."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.config.rl import AnsweringSettings
from pipeline.errors import UserError
from pipeline.generation.groups import Group, sample_groups
from pipeline.generation.text import answer_stops, content_of
from pipeline.models.base import LanguageModel
from pipeline.problems.rewards import Rewards
from pipeline.problems.sets import Problem
from pipeline.tokenization.base import Ids, Tokenizer
from pipeline.tokenization.chat import render_prompt
from pipeline.tokenization.jinja import RefusedChatError

log = logging.getLogger(__name__)

MOST_DROPPED = 0.2
ROOM_TO_REASON = 128
# Of the lengths of the expected answers.
SAMPLED_ANSWERS, ANSWER_QUANTILE, ANSWER_MARGIN = 2000, 0.99, 1.5


@dataclass(frozen=True)
class Posed:
    problem: Problem
    prompt: Ids


@dataclass(frozen=True)
class Attempt:
    tokens: Ids
    """With the token that ended it."""
    text: str
    ended: bool
    reward: float
    parts: dict[str, float]
    entropy: float
    """Summed over its tokens."""


class Examiner:
    """Poses problems to a model, and rewards its answers."""

    def __init__(self, settings: AnsweringSettings, tokenizer: Tokenizer, longest: int, *, reasons: bool) -> None:
        """`longest` is the most tokens of a prompt with its answer."""
        self.settings = settings
        self.rewards = Rewards(settings)
        self._tokenizer = tokenizer
        self._longest = longest
        self._reasons = reasons
        self._stops = answer_stops(tokenizer)

    def pose(self, problems: Iterable[Problem], side: str) -> tuple[list[Posed], dict[str, int]]:
        """Also returns how many were dropped, by reason. `side` is for the messages."""
        posed = []
        faults: dict[str, list[str]] = {}
        for problem in problems:
            try:
                prompt = render_prompt(self._tokenizer, problem.chat, include_reasoning=self._reasons)
            except RefusedChatError:
                faults.setdefault("refused by the template", []).append(problem.origin)
                continue
            if len(prompt) < self._longest:
                posed.append(Posed(problem, prompt))
            else:
                faults.setdefault(f"too long for {self._longest} tokens", []).append(problem.origin)
        total = len(posed) + sum(map(len, faults.values()))
        for fault, origins in faults.items():
            message = f"{len(origins):,} of {total:,} {side} problems are {fault}, first {origins[0]}"
            if len(origins) > MOST_DROPPED * total:
                raise UserError(f"data.problems: {message}. Change those, or rl.seq_len, or take another model.")
            log.warning(f"Warning: {message}. They are dropped.")
        return posed, {fault: len(origins) for fault, origins in faults.items()}

    def answer_limit(self, posed: Sequence[Posed]) -> int:
        """What `max_tokens` comes to."""
        if self.settings.max_tokens != "auto":
            return self.settings.max_tokens
        some = posed[:: math.ceil(len(posed) / SAMPLED_ANSWERS)]
        lengths = [len(self._tokenizer.encode_in_chat(one.problem.expected or "")) + 1 for one in some]
        needed = math.ceil(ANSWER_MARGIN * np.quantile(lengths, ANSWER_QUANTILE, method="higher")) + 1
        is_bare = list(self.settings.reward) == ["exact"] and not self._reasons
        return needed if is_bare else max(needed, ROOM_TO_REASON)

    def _attempt(self, problem: Problem, tokens: Ids, entropy: float) -> Attempt:
        ended = tokens[-1:].flat[0] in self._stops
        text = content_of(self._tokenizer, tokens[:-1] if ended else tokens)
        parts = self.rewards.parts(problem, text, ended)
        return Attempt(tokens, text, ended, self.rewards.total(parts), parts, entropy)

    def attempts(
        self, model: LanguageModel, posed: Sequence[Posed], max_tokens: int, seeds: Sequence[int] | None = None
    ) -> list[list[Attempt]]:
        """A group for each problem, from its seed. Without seeds, its one greedy answer.

        Equal answers in a group are one object, which is rewarded once.
        """
        groups = [
            Group(one.prompt, min(max_tokens, self._longest - len(one.prompt)), seeds[index] if seeds else 0)
            for index, one in enumerate(posed)
        ]
        size, temperature = (self.settings.group_size, self.settings.temperature) if seeds else (1, 0.0)
        found = []
        for one, answers in zip(posed, sample_groups(model, groups, size, temperature, self._stops), strict=True):
            distinct = {answer.tokens.tobytes(): answer for answer in answers}
            attempts = {key: self._attempt(one.problem, *answer) for key, answer in distinct.items()}
            found.append([attempts[answer.tokens.tobytes()] for answer in answers])
        return found
