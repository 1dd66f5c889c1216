"""Splits a generated answer into its reasoning and its content, in the format of the model's chat template."""

import re
from dataclasses import dataclass

from pipeline.tokenization.exchanges import UNIT
from pipeline.tokenization.jinja import THINK, THINK_END
from pipeline.tokenization.probing import CONTENT, PLAIN, REASONED, REASONING, ExchangeRenderer


def _opens_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK)


@dataclass(frozen=True)
class ReasoningFormat:
    """What a template writes around an answer's reasoning and content, such as `<think>` and `</think>`."""

    plain_opening: str
    """What precedes an answer without reasoning, such as an empty `<think>` block."""
    reasoning_opening: str
    separator: re.Pattern[str] | None
    """Matches the text between the reasoning and the content."""
    partial_separators: tuple[str, ...]
    """The prefixes of the separator, longest first. Streaming holds them back."""
    opened_by_prompt: bool
    """Whether the usual generation prompt ends inside the reasoning."""

    @classmethod
    def of(cls, render_exchange: ExchangeRenderer, *, has_think_tags: bool) -> "ReasoningFormat":
        """Finds the format by rendering probe chats.

        With `has_think_tags`, the model may write `<think>` even if its template has no place for reasoning.
        """
        plain = render_exchange(PLAIN, 1)
        opening, reasons, rest = render_exchange(REASONED, 1).answer.partition(REASONING)
        separator = rest.partition(CONTENT)[0].strip()
        if not reasons:
            opening, separator = (THINK, THINK_END) if has_think_tags else ("", "")
        units = UNIT.findall(separator)
        partial_separators = tuple(separator[:end] for end in range(len(separator) - 1, 0, -1))
        pattern = re.compile(r"\s*".join(re.escape(unit) for unit in units if unit.strip())) if separator else None
        plain_opening = plain.answer.partition(CONTENT)[0].strip()
        return cls(plain_opening, opening.strip(), pattern, partial_separators, _opens_reasoning(plain.prompt))

    def _leaves_reasoning_open(self, text: str) -> bool:
        """Whether the text opens reasoning, or is cut off inside an opening of several tokens."""
        opening = self.reasoning_opening
        if not (opening and self.separator):
            return False
        return opening in text or (opening.startswith(text) and text.startswith(UNIT.findall(opening)[0]))

    def split_reasoning(self, text: str, prompt: str | None = None, *, growing: bool = False) -> list[str]:
        """The reasoning, if there is any, and the content, which is empty if the reasoning never ends.

        While the text is still `growing`, an ending that could be the start of a marker is held back.
        """
        openings = sorted(filter(None, {self.plain_opening, self.reasoning_opening}), key=len, reverse=True)
        if not (openings or self.separator):
            return [text]
        start = text.lstrip()
        if growing and any(opening.startswith(start) for opening in openings):
            return [""]
        is_reasoning = self.opened_by_prompt if prompt is None else _opens_reasoning(prompt)
        if opening := next(filter(start.startswith, openings), None):
            text = start.removeprefix(opening).lstrip()
            is_reasoning = opening != self.plain_opening
        parts = [text]
        if self.separator and (found := self.separator.search(text)):
            parts = [*filter(None, [text[: found.start()].rstrip()]), text[found.end() :].lstrip()]
            is_reasoning = False
        elif growing:
            return [text.removesuffix(next(filter(text.endswith, self.partial_separators), "")).rstrip()]
        is_open = (is_reasoning and self.separator) or self._leaves_reasoning_open(parts[-1])
        return [*parts, ""] if is_open and not growing else parts
