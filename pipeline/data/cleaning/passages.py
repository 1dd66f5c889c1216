"""Finds examples, such as held-out chats, inside documents of any layout.

A document holds an example if it has every line of the prompt close together, in any order and any spelling. A short
or stock prompt is ordinary language, so it counts only where its answer follows it. A question that only
contains the prompt, as `user: turn left twice` contains "turn left", is another question.

The search has two steps, so that its time is linear in the text however many examples there are. First, NumPy hashes
every run of a few letters in the text and looks up one such run, the anchor, of each example. Then each hit is checked
with `normal_form`.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.data.cleaning.prompts import Example, normal_form, unspaced

# All lengths are in letters: characters without spaces and punctuation.
DISTINCTIVE_LENGTH = 40
"""From about nine words, a prompt doesn't occur in other text by chance."""
TRIVIAL_LENGTH = 20
"""Shorter wording without a digit, such as "Hello" with the answer "Hi", may occur in any book."""
PHRASE_WORDS = 3
"""A turn with fewer words, such as "Good morning", may open any chat."""
LABEL_LENGTH = 32
"""What may stand between two parts of an example, such as `### Response:` or the markers of a chat template."""
ANCHOR_LENGTHS = (1, 2, 4, 8, 16, 32)

_MULTIPLIERS = np.array([0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35, 0x27D4EB2F, 0x165667B1, 0xCC9E2D51], dtype=np.uint32)
_BUCKET_BITS = 22
_CJK = re.compile("[\u3040-\u30ff\u3400-\u9fff]")
_DIGIT = re.compile(r"\d")
_NO_PROSE = re.compile(r"[\W_]*+(?:answer|response|assistant|\w)?[\W_]*|.*[:：<\[#].*", re.DOTALL | re.IGNORECASE)
"""Matches punctuation, a label or markup, but not the rest of a sentence."""
_ANSWER_START = re.compile(r"\s*.{0,200}\S*", re.DOTALL)
_REST_OF_WORD = re.compile(r"\S{0,8}")
_REST_OF_LINE_AND_NEXT = re.compile(r".{0,500}(?:\s*\n.{0,500})?")
_QUESTION_LABEL = re.compile(r"(?:^|\W)(?:user|human|q|question|prompt|instruction|input)\W?:\s*(.*)\Z", re.IGNORECASE)
_ENDS_MID_SENTENCE = re.compile(r"[^\W_] +\Z")
_STARTS_MID_SENTENCE = re.compile(r" +[^\W_]++(?!:)")
_DEPENDS_ON_CONTEXT = re.compile(r"!(?!=)|^\s*-\s")
"""What `normal_form` keeps or drops according to its neighbours: an exclamation mark, and the dash of a list item."""


class _LetterTable(dict[int, str]):
    """For `str.translate`. It keeps letters, digits, `+` and `=`, without case and accents."""

    def __missing__(self, code: int) -> str:
        decomposed = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", chr(code)).casefold())
        self[code] = "".join(char for char in decomposed if char.isalnum() or char in "+=")
        return self[code]


_LETTERS = _LetterTable({ord("ʼ"): "", ord("ı"): "i"})  # Unicode counts this apostrophe as a letter.


def _length(text: str) -> int:
    """The number of letters. A Chinese or Japanese character says about as much as three."""
    letters = text.translate(_LETTERS)
    return len(letters) + (0 if letters.isascii() else 2 * len(_CJK.findall(letters)))


def _is_trivial(text: str) -> bool:
    return _length(text) < TRIVIAL_LENGTH and not _DIGIT.search(text)


def _words(text: str) -> str:
    return unspaced(normal_form(_DEPENDS_ON_CONTEXT.sub(" ", text)))


def _splits_word(text: str, position: int) -> bool:
    """Whether it lies inside a word or a name such as `I_RUN`. The `n` of an escaped line break is no letter."""
    before = text[max(0, position - 2) : position]
    pair = before.removesuffix("_")[-1:] + text[position : position + 1]
    return len(pair) == 2 and pair.isalpha() and not _CJK.search(pair) and before != "\\n"


def _run_hashes(letters: str) -> Iterator[tuple[int, NDArray[np.uint32]]]:
    """For each anchor length, the hash of the run of that many letters that starts at each position."""
    hashes = np.frombuffer(letters.encode("utf-32-le"), dtype="<u4")
    for length, multiplier in zip(ANCHOR_LENGTHS, _MULTIPLIERS, strict=True):
        if half := length // 2:
            hashes = (hashes[:-half] ^ (hashes[:-half] >> 15)) + hashes[half:]
        hashes = hashes * multiplier
        yield length, hashes


def _buckets(hashes: NDArray[np.uint32]) -> NDArray[np.uint32]:
    return hashes >> np.uint32(32 - _BUCKET_BITS)


class _Part(NamedTuple):
    text: str
    letters: str


def _parts(texts: Iterable[str]) -> list[_Part]:
    return [_Part(text, letters) for text in texts if (letters := text.translate(_LETTERS))]


@dataclass(frozen=True)
class _Pattern:
    """One way in which a document can hold an example."""

    example: int
    prompt: list[_Part]
    answer: _Part | None
    others: list[_Part]
    """The example's remaining lines. Those that stand nearby belong to the passage."""
    needs_answer: bool = False
    needs_whole_document: bool = False

    @property
    def required(self) -> list[_Part]:
        return [*self.prompt, self.answer] if self.needs_answer and self.answer else self.prompt

    @cached_property
    def reach(self) -> int:
        """How far apart two of its parts can stand."""
        return sum(len(part.letters) + LABEL_LENGTH for part in [*self.prompt, *self.others])


def _patterns(index: int, example: Example, *, needs_answer: bool) -> Iterator[_Pattern]:
    prompt = _parts(example.prompt.splitlines())
    if not prompt:
        return
    answer = next(iter(_parts(_ANSWER_START.findall(example.answer)[:1])), None)
    others = _parts(f"{example.answer}\n{example.rest}".splitlines())
    is_specific = not example.is_stock and not needs_answer
    if is_specific and _length(example.prompt) >= DISTINCTIVE_LENGTH:
        yield _Pattern(index, prompt, answer, others)
        return
    is_phrase = len(example.prompt.split()) >= PHRASE_WORDS or not _is_trivial(example.prompt)
    if is_specific and is_phrase:
        # A whole turn of a chat that was read as text counts whatever its answer.
        yield _Pattern(index, _parts([f"user: {example.prompt}\nassistant:"]), answer, others)
    if answer:
        is_greeting = example.is_stock and _length(example.answer) < DISTINCTIVE_LENGTH
        is_common = is_greeting or _is_trivial(example.prompt + example.answer)
        yield _Pattern(index, prompt, answer, others, needs_answer=True, needs_whole_document=is_common)
        if is_common and not is_greeting:
            # In a longer document, such as a chat with a system prompt, it counts as two whole turns.
            yield _Pattern(index, _parts([f"user: {example.prompt}\nassistant: {answer.text}"]), None, others)


class _Anchor(NamedTuple):
    expected_hits: float
    """A guess at how often it occurs in a text, by which the rarest anchor of a pattern is chosen."""
    length: int
    hash: int
    offset: int
    """Its position in the letters of `part`."""
    part: _Part


def _rarest_anchors(patterns: Sequence[_Pattern]) -> list[_Anchor]:
    """For each pattern, the run of letters that the fewest others share. Templated prompts share most of theirs."""
    by_length: dict[int, list[tuple[int, _Part]]] = defaultdict(list)
    for index, pattern in enumerate(patterns):
        for part in pattern.required:
            by_length[min(ANCHOR_LENGTHS[-1], 2 ** (len(part.letters).bit_length() - 1))].append((index, part))
    candidates: list[list[_Anchor]] = [[] for _ in patterns]
    for length, parts in by_length.items():
        joined = " ".join(part.letters for _, part in parts)
        hashes = next(found for size, found in _run_hashes(joined) if size == length)
        buckets = _buckets(hashes)
        counts = np.bincount(buckets)[buckets]
        start = 0
        for index, part in parts:
            offset = int(counts[start : start + len(part.letters) - length + 1].argmin())
            expected_hits = (int(counts[start + offset]) - 1) / len(patterns) + 8.0**-length
            candidates[index].append(_Anchor(expected_hits, length, int(hashes[start + offset]), offset, part))
            start += len(part.letters) + 1
    return [min(own) for own in candidates]


class _Span(NamedTuple):
    start: int
    end: int

    def is_inside(self, other: "_Span") -> bool:
        return self != other and other.start <= self.start and self.end <= other.end


class _Document:
    """Its spans count letters, and `characters` converts them."""

    def __init__(self, text: str, letters: str) -> None:
        self.text = text
        self.letters = letters

    @cached_property
    def _letters_up_to(self) -> NDArray[np.int64]:
        lengths = map(len, map(_LETTERS.__getitem__, map(ord, self.text)))
        return np.cumsum(np.fromiter(lengths, dtype=np.int64, count=len(self.text)))

    def characters(self, span: _Span) -> _Span:
        first, last = np.searchsorted(self._letters_up_to, [span.start, span.end - 1], side="right").tolist()
        return _Span(first, last + 1)

    def _spells(self, part: _Part, span: _Span) -> bool:
        """Whether the numbers and signs are the same too, and not only the letters: `2.3` is not `23`, nor is `234`."""
        start, end = self.characters(span)
        if _splits_word(self.text, start) or _splits_word(self.text, end):
            return False
        return _words(part.text) in _words(self.text[max(0, start - 24) : end + 24])

    def occurrences(self, part: _Part, window: _Span) -> list[_Span]:
        found = []
        start = self.letters.find(part.letters, *window)
        while start >= 0:
            found.append(_Span(start, start + len(part.letters)))
            start = self.letters.find(part.letters, start + 1, window.end)
        return [span for span in found if self._spells(part, span)]

    def _follows(self, answer: _Span, prompt: _Span) -> bool:
        """Whether nothing but a label stands between the two."""
        if not 0 <= answer.start - prompt.end <= LABEL_LENGTH:
            return False
        return bool(_NO_PROSE.fullmatch(self.text, self.characters(prompt).end, self.characters(answer).start))

    def _is_part_of_question(self, prompt: _Span, answer: _Part | None) -> bool:
        """Whether it stands in a line such as `user: ...`, in a sentence that has further words."""
        start, end = self.characters(prompt)
        question = _QUESTION_LABEL.search(self.text[max(0, start - 200) : start])
        if not question:
            return False
        is_answered = answer is not None and self.letters.startswith(answer.letters, prompt.end)
        goes_on = _STARTS_MID_SENTENCE.match(self.text, end) and not is_answered
        return bool(goes_on or _ENDS_MID_SENTENCE.search(question[1]))

    def _prompt_lines(self, pattern: _Pattern, window: _Span) -> list[list[_Span]]:
        """The occurrences of each line of the prompt."""
        found = [self.occurrences(part, window) for part in pattern.prompt]
        if len(found) == 1:
            return [[span for span in found[0] if not self._is_part_of_question(span, pattern.answer)]]
        # A question may repeat words of its context, as "Who had seven sons?" does. Those are not the question.
        lines = [span for spans in found for span in spans]
        return [[span for span in spans if not any(map(span.is_inside, lines))] for spans in found]

    def passage(self, pattern: _Pattern, position: int) -> _Span | None:
        """The characters of the passage that holds the pattern around this position, if there is one."""
        window = _Span(max(0, position - pattern.reach), position + pattern.reach)
        if pattern.needs_whole_document and len(self.letters) > pattern.reach + LABEL_LENGTH:
            return None
        if any(self.letters.find(part.letters, *window) < 0 for part in pattern.required):
            return None
        prompt = self._prompt_lines(pattern, window)
        if not all(prompt):
            return None
        lines = [span for spans in prompt for span in spans]
        answers = self.occurrences(pattern.answer, window) if pattern.answer else []
        answers = [span for span in answers if any(self._follows(span, line) for line in lines)]
        if pattern.needs_answer and not answers:
            return None
        # A short line such as "Yes." may also occur elsewhere in the window, as part of other text.
        others = [self.occurrences(part, window) for part in pattern.others if not _is_trivial(part.text)]
        found = [spans for spans in [*prompt, answers, *others] if spans]
        nearest = [min(spans, key=lambda span: abs(span.start - position)) for spans in found]
        start, end = self.characters(_Span(min(span.start for span in nearest), max(span.end for span in nearest)))
        # After a prompt without the known answer, another wording of the answer probably follows.
        following = (_REST_OF_WORD if answers else _REST_OF_LINE_AND_NEXT).match(self.text, end)
        return _Span(start, following.end() if following else end)


class Passage(NamedTuple):
    document: int
    example: int
    start: int
    """In characters of the document."""
    end: int


class PassageFinder:
    def __init__(self, examples: Iterable[Example], *, needs_answer: bool = False) -> None:
        """With `needs_answer`, even a long prompt counts only where its answer follows it."""
        patterns = [
            pattern
            for index, example in enumerate(examples)
            for pattern in _patterns(index, example, needs_answer=needs_answer)
        ]
        self._anchored: dict[tuple[int, int], list[tuple[_Anchor, _Pattern]]] = defaultdict(list)
        self._has_anchor: dict[int, NDArray[np.bool_]] = {}
        """For each anchor length, a table of hash buckets that rules out nearly all positions at once."""
        for anchor, pattern in zip(_rarest_anchors(patterns), patterns, strict=True):
            self._anchored[anchor.length, anchor.hash].append((anchor, pattern))
            if anchor.length not in self._has_anchor:
                self._has_anchor[anchor.length] = np.zeros(2**_BUCKET_BITS, dtype=bool)
            self._has_anchor[anchor.length][anchor.hash >> (32 - _BUCKET_BITS)] = True

    def _candidates(self, letters: str) -> Iterator[tuple[int, _Pattern]]:
        """Each position at which the anchored part of a pattern starts."""
        for length, hashes in _run_hashes(letters):
            if length not in self._has_anchor:
                continue
            positions = np.flatnonzero(self._has_anchor[length].take(_buckets(hashes)))
            for position, run_hash in zip(positions.tolist(), hashes[positions].tolist(), strict=True):
                for anchor, pattern in self._anchored.get((length, run_hash), ()):
                    start = position - anchor.offset
                    if start >= 0 and letters.startswith(anchor.part.letters, start):
                        yield start, pattern

    def find(self, texts: Sequence[str]) -> Iterator[Passage]:
        letters = [text.translate(_LETTERS) for text in texts]
        starts = np.cumsum([0, *(len(own) + 1 for own in letters)])
        documents: dict[int, _Document] = {}
        for position, pattern in self._candidates(" ".join(letters)):
            index = int(starts.searchsorted(position, side="right")) - 1
            if index not in documents:
                documents[index] = _Document(texts[index], letters[index])
            if span := documents[index].passage(pattern, position - int(starts[index])):
                yield Passage(index, pattern.example, *span)
