"""Structured outputs: llguidance masks the tokens with which an answer would be no label, or not fit its schema."""

import json
from collections.abc import Sequence
from functools import cached_property, lru_cache
from types import SimpleNamespace

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from pipeline.config.answers import AnswerFormat
from pipeline.errors import UserError
from pipeline.tokenization.base import TokenIds, Tokenizer
from pipeline.tokenization.chat import Chat, render_parts

Bias = NDArray[np.float32]
ONE_LINE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
"""How `as_decoded` spells the answers in training."""
PLACEHOLDER = "placeholder"
CACHED_BYTES = 2**26
LONGEST_CLOSING = 10_000
"""In tokens. Only a schema that no short value fits needs more."""


class _Encoder(SimpleNamespace):
    """A tokenizer in the form that llguidance wraps."""

    def __call__(self, text: bytes) -> list[int]:
        token_ids: list[int] = self.encode(text.decode()).tolist()
        return token_ids


@lru_cache(maxsize=2)
def _vocabulary(tokenizer: Tokenizer) -> LLTokenizer:
    if not tokenizer.has_plain_ids:
        raise UserError("labels and JSON need a tokenizer whose token ids spell the whole text, and this one's don't")
    stops = tokenizer.stop_ids(chat=True)
    encoder = _Encoder(
        eos_token_id=stops[0],
        bos_token_id=None,
        tokens=tokenizer.pieces,
        special_token_ids=sorted(tokenizer.all_special_ids()),
        encode=tokenizer.encode_in_chat,
    )
    # An answer ends only as in training. Several stop tokens would share its probability.
    return LLTokenizer(TokenizerWrapper(encoder))


def _start_rule(tokenizer: Tokenizer) -> str:
    """An answer with all that the chat template puts around it, such as a space or the header of a channel."""
    chat = Chat(messages=[{"role": "user", "content": "?"}, {"role": "assistant", "content": PLACEHOLDER}])
    [rendered] = render_parts(tokenizer, chat)
    stops = tokenizer.stop_ids(chat=True)
    special_ids = tokenizer.all_special_ids()
    items: list[str] = []
    text = b""
    for token_id in [*rendered.tokens[rendered.trained].tolist(), stops[0]]:
        if token_id not in special_ids and token_id not in stops:
            text += tokenizer.piece(token_id)
            continue
        before, found, after = text.decode().partition(PLACEHOLDER)
        items += filter(None, (before and json.dumps(before), found and "answer", after and json.dumps(after)))
        text = b""
        if token_id in stops:
            break
        items.append(f"<[{token_id}]>")
    return f"start: {' '.join(items)}"


def _answer_rule(labels: Sequence[str], json_schema: str) -> str:
    if labels:
        return f"answer: LABEL\nLABEL: {' | '.join(json.dumps(label, ensure_ascii=False) for label in labels)}"
    return f"answer: %json {json.dumps(json.loads(json_schema) | {'x-guidance': ONE_LINE})}"


class AnswerGrammar:
    """The answers that are allowed, compiled for one tokenizer."""

    def __init__(self, tokenizer: Tokenizer, labels: Sequence[str], json_schema: str) -> None:
        vocabulary = _vocabulary(tokenizer)
        self._pieces = tokenizer.pieces
        lark = f"{_start_rule(tokenizer)}\n{_answer_rule(labels, json_schema)}"
        self._start = LLMatcher(vocabulary, LLMatcher.grammar_from_lark(lark), log_level=0)
        if self._start.is_error():
            reason = self._start.get_error().strip().partition("\n")[0]
            raise UserError(f"decoding cannot be constrained to {'the labels' if labels else 'the schema'}: {reason}")
        self._stop = vocabulary.eos_token
        self.has_labels = bool(labels)
        self.forced_ending = lru_cache(maxsize=2**16)(self._forced_ending)
        self._biases: dict[tuple[int, ...], Bias] = {}
        self._most_cached = CACHED_BYTES // (4 * len(self._pieces)) if labels else 0

    def matcher(self) -> LLMatcher:
        return self._start.deep_copy()

    def _allowed(self, matcher: LLMatcher) -> NDArray[np.bool_]:
        return np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(self._pieces)] > 0

    def cached_bias(self, tokens: tuple[int, ...]) -> Bias | None:
        """Labels begin in few ways, so their masks are computed once for all sequences."""
        return self._biases.get(tokens)

    def bias(self, tokens: tuple[int, ...], matcher: LLMatcher) -> Bias:
        bias_V = np.where(self._allowed(matcher), np.float32(0), np.float32(-np.inf))
        if len(self._biases) < self._most_cached:
            self._biases[tokens] = bias_V
        return bias_V

    def _forced_ending(self, tokens: tuple[int, ...]) -> list[int]:
        """The rest of a label that these tokens have decided."""
        matcher = self.matcher()
        matcher.consume_tokens(list(tokens))
        ending: list[int] = []
        while len(allowed := np.flatnonzero(self._allowed(matcher))) == 1:
            ending.append(int(allowed[0]))
            if ending[-1] == self._stop:
                return ending
            matcher.consume_token(ending[-1])
        return []

    @cached_property
    def _closing_orders(self) -> list[NDArray[np.int64]]:
        """The token ids from the best to end an answer with to the worst: outside a string, and inside one."""

        def order(best: bytes) -> NDArray[np.int64]:
            first_bytes = [best.find(piece[:1]) if piece and piece[:1] in best else len(best) for piece in self._pieces]
            return np.lexsort(([len(piece) or np.inf for piece in self._pieces], first_bytes))

        return [order(b'}]",0'), order(b'"0')]

    def closing(self, tokens: TokenIds) -> list[int]:
        """A few tokens that make a whole answer of one that was cut off."""
        matcher = self.matcher()
        matcher.consume_tokens(tokens.tolist())
        brackets = [index for index, piece in enumerate(self._pieces) if piece in (b"}", b"]")]
        closing: list[int] = []
        while not (matcher.is_accepting() or matcher.is_stopped()) and len(closing) < LONGEST_CLOSING:
            allowed_V = self._allowed(matcher)
            is_in_string = bool(allowed_V[brackets].all())
            order = self._closing_orders[is_in_string]
            closing.append(int(order[allowed_V[order].argmax()]))
            matcher.consume_token(closing[-1])
        return closing


class AnswerConstraint:
    """The `Constraint` of one sequence."""

    def __init__(self, grammar: AnswerGrammar) -> None:
        self.grammar = grammar
        self._tokens: tuple[int, ...] = ()
        self._matcher: LLMatcher | None = None
        self._matched = 0

    def advance(self, tokens: TokenIds) -> None:
        self._tokens += tuple(tokens.tolist())

    def forced_ending(self) -> Sequence[int]:
        """JSON has choices up to its end, so looking would only cost time."""
        return self.grammar.forced_ending(self._tokens) if self.grammar.has_labels else ()

    def logit_bias(self, remaining: int) -> Bias:
        if (known := self.grammar.cached_bias(self._tokens)) is not None:
            return known
        self._matcher = self._matcher or self.grammar.matcher()
        self._matcher.consume_tokens(list(self._tokens[self._matched :]))
        self._matched = len(self._tokens)
        return self.grammar.bias(self._tokens, self._matcher)


_compiled = lru_cache(maxsize=16)(AnswerGrammar)


def grammar_for(tokenizer: Tokenizer, answers: AnswerFormat) -> AnswerGrammar:
    """Raises `UserError` if llguidance cannot follow the schema."""
    return _compiled(tokenizer, tuple(answers.labels), answers.json_schema)
