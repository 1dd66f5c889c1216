"""Rollouts: a model's answers to problems, with their rewards."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.config.answers import AnswerFormat
from pipeline.config.rl import AnsweringSettings
from pipeline.generation.groups import PromptGroup, sample_groups
from pipeline.generation.text import answer_stops, content_of
from pipeline.models.base import LanguageModel
from pipeline.rl.problems import Faults, Problem
from pipeline.rl.rewards import Rewards, unfit
from pipeline.tokenization.base import TokenIds, Tokenizer
from pipeline.tokenization.chat import render_prompt
from pipeline.tokenization.grammars import grammar_for
from pipeline.tokenization.jinja import RefusedChatError

# `max_tokens: auto` is a margin times a quantile of the lengths of some expected answers.
SAMPLED_ANSWERS = 2000
ANSWER_QUANTILE = 0.99
ANSWER_MARGIN = 1.5
# It is at least this for an answer that may explain itself, and this much more for a model that reasons.
ROOM_TO_EXPLAIN = 128
ROOM_TO_REASON = 512


@dataclass(frozen=True)
class TokenizedPrompt:
    problem: Problem
    prompt: TokenIds


@dataclass(frozen=True)
class Rollout:
    tokens: TokenIds
    """Including the stop token, if the model wrote one."""
    text: str
    ended: bool
    reward: float
    parts: dict[str, float]
    """The value of each reward function, before its weight."""
    entropy: float
    """Summed over its tokens."""


class RolloutGenerator:
    """Tokenises problems, samples a model's answers to them, and rewards those."""

    def __init__(
        self,
        settings: AnsweringSettings,
        tokenizer: Tokenizer,
        max_seq_len: int,
        *,
        reasons: bool,
        answers: AnswerFormat | None = None,
    ) -> None:
        self.settings = settings
        self.rewards = Rewards(settings)
        self._tokenizer = tokenizer
        self.longest = max_seq_len if settings.seq_len == "auto" else settings.seq_len
        """The most tokens of a prompt with its answer."""
        self._reasons = reasons
        self._stops = answer_stops(tokenizer)
        self._grammar = grammar_for(tokenizer, answers) if answers and answers.is_structured else None

    def _tokenized(self, problem: Problem) -> TokenizedPrompt | str:
        """The tokenised prompt, or else the reason why the problem cannot be used."""
        if fault := unfit(problem, self.settings.reward):
            return fault
        try:
            prompt = render_prompt(self._tokenizer, problem.chat, include_reasoning=self._reasons)
        except RefusedChatError:
            return "refused by the template"
        return TokenizedPrompt(problem, prompt) if len(prompt) < self.longest else f"too long for {self.longest} tokens"

    def tokenize(self, problems: Iterable[Problem]) -> tuple[list[TokenizedPrompt], Faults]:
        prompts = []
        faults: Faults = {}
        for problem in problems:
            if isinstance(found := self._tokenized(problem), TokenizedPrompt):
                prompts.append(found)
            else:
                faults.setdefault(found, []).append(problem.origin)
        return prompts, faults

    def answer_limit(self, prompts: Sequence[TokenizedPrompt]) -> int:
        """The value of `max_tokens`, with `auto` resolved for these problems."""
        if self.settings.max_tokens != "auto":
            return self.settings.max_tokens
        some = prompts[:: math.ceil(len(prompts) / SAMPLED_ANSWERS)]
        lengths = [len(self._tokenizer.encode_in_chat(one.problem.expected or "")) + 1 for one in some]
        needed = math.ceil(ANSWER_MARGIN * np.quantile(lengths, ANSWER_QUANTILE, method="higher")) + 1
        if self._reasons:
            return needed + ROOM_TO_REASON
        return needed if list(self.settings.reward) == ["exact"] else max(needed, ROOM_TO_EXPLAIN)

    def _rollout(self, prompt: TokenizedPrompt, tokens: TokenIds, entropy: float) -> Rollout:
        ended = tokens[-1:].flat[0] in self._stops
        text = content_of(self._tokenizer, tokens[:-1] if ended else tokens, prompt.prompt)
        parts = self.rewards.parts(prompt.problem, text, ended)
        return Rollout(tokens, text, ended, self.rewards.total(parts), parts, entropy)

    def rollouts(
        self,
        model: LanguageModel,
        prompts: Sequence[TokenizedPrompt],
        max_tokens: int,
        seeds: Sequence[int] | None = None,
    ) -> list[list[Rollout]]:
        """Samples a group of rollouts for each problem, from its seed. Without seeds, each gets one greedy rollout.

        Equal answers in a group are one object, which is rewarded once.
        """
        groups = [
            PromptGroup(one.prompt, min(max_tokens, self.longest - len(one.prompt)), seeds[index] if seeds else 0)
            for index, one in enumerate(prompts)
        ]
        size = self.settings.group_size if seeds else 1
        temperature = self.settings.temperature if seeds else 0.0
        found = []
        sampled = sample_groups(model, groups, size, temperature, self._stops, self._grammar)
        for one, answers in zip(prompts, sampled, strict=True):
            distinct = {answer.tokens.tobytes(): answer for answer in answers}
            rollouts = {key: self._rollout(one, *answer) for key, answer in distinct.items()}
            found.append([rollouts[answer.tokens.tobytes()] for answer in answers])
        return found
