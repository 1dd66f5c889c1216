"""Splits what a model writes into its reasoning and its answer, as its chat template lays them out."""

import re
from dataclasses import dataclass

from pipeline.tokenization.exchanges import UNIT
from pipeline.tokenization.jinja import THINK, THINK_END
from pipeline.tokenization.probing import CONTENT, PLAIN, REASONED, REASONING, Exchanging


def _opens_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK)


@dataclass(frozen=True)
class Frame:
    """What a template writes around an answer's content, such as an empty block for reasoning."""

    plain_opening: str
    """Before an answer without reasoning."""
    reasoning_opening: str
    divider: re.Pattern[str] | None
    """Between the reasoning and the content."""
    pending: tuple[str, ...]
    """What may yet grow into the divider."""
    opened_by_prompt: bool
    """Whether the usual prompt ends inside the reasoning."""

    @classmethod
    def of(cls, exchanging: Exchanging, *, knows_think: bool) -> "Frame":
        """A model that `knows_think` may reason even where its template gives that no place."""
        plain = exchanging(PLAIN, 1)
        opening, reasons, rest = exchanging(REASONED, 1).answer.partition(REASONING)
        divider = rest.partition(CONTENT)[0].strip()
        if not reasons:
            opening, divider = (THINK, THINK_END) if knows_think else ("", "")
        units = UNIT.findall(divider)
        pending = tuple(divider[:end] for end in range(len(divider) - 1, 0, -1))
        pattern = re.compile(r"\s*".join(re.escape(unit) for unit in units if unit.strip())) if divider else None
        plain_opening = plain.answer.partition(CONTENT)[0].strip()
        return cls(plain_opening, opening.strip(), pattern, pending, _opens_reasoning(plain.prompt))

    def _leaves_reasoning_open(self, text: str) -> bool:
        """Also where the text is cut off within an opening of several tokens."""
        opening = self.reasoning_opening
        if not (opening and self.divider):
            return False
        return opening in text or (opening.startswith(text) and text.startswith(UNIT.findall(opening)[0]))

    def split_reasoning(self, text: str, prompt: str | None = None, *, growing: bool = False) -> list[str]:
        """The reasoning, if there is any, and the content, which is empty if the reasoning never closes.

        While `growing`, what may belong to the frame waits.
        """
        openings = sorted(filter(None, {self.plain_opening, self.reasoning_opening}), key=len, reverse=True)
        if not (openings or self.divider):
            return [text]
        start = text.lstrip()
        if growing and any(opening.startswith(start) for opening in openings):
            return [""]
        is_reasoning = self.opened_by_prompt if prompt is None else _opens_reasoning(prompt)
        if opening := next(filter(start.startswith, openings), None):
            text = start.removeprefix(opening).lstrip()
            is_reasoning = opening != self.plain_opening
        parts = [text]
        if self.divider and (found := self.divider.search(text)):
            parts = [*filter(None, [text[: found.start()].rstrip()]), text[found.end() :].lstrip()]
            is_reasoning = False
        elif growing:
            return [text.removesuffix(next(filter(text.endswith, self.pending), "")).rstrip()]
        is_open = (is_reasoning and self.divider) or self._leaves_reasoning_open(parts[-1])
        return [*parts, ""] if is_open and not growing else parts
