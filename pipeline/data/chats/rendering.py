"""Applies the chat template to a stage's chats, and counts those that it refuses or renders only in part."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

from pipeline.errors import UserError
from pipeline.tokenization.base import Tokenizer
from pipeline.tokenization.chat import Chat, TokenizedChat, render_parts
from pipeline.tokenization.jinja import RefusedChatError

log = logging.getLogger(__name__)

MAX_REFUSED = 0.2
REFUSED = "refused by the template"


def count_one(counts: dict[str, Any], group: str, name: str) -> None:
    own = counts.setdefault(group, {})
    own[name] = own.get(name, 0) + 1


class Renderer:
    def __init__(self, tokenizer: Tokenizer, counts: Sequence[dict[str, Any]], *, include_reasoning: bool) -> None:
        """`counts` has a dictionary for each source, to which refusals and omissions are added."""
        self._tokenizer = tokenizer
        self._counts = counts
        self._include_reasoning = include_reasoning
        self._seen = 0
        self._faults: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def _note(self, source: int, group: str, fault: str, where: str) -> None:
        count_one(self._counts[source], group, fault)
        self._faults[fault] += 1
        self._first.setdefault(fault, where)

    def render(self, source: int, origin: str, *sides: Chat) -> list[list[TokenizedChat]]:
        """The sequences of each side of a record: one side for a chat, two for a pair. Empty if it is refused."""
        self._seen += 1
        try:
            rendered = [
                render_parts(self._tokenizer, chat, include_reasoning=self._include_reasoning) for chat in sides
            ]
        except RefusedChatError as error:
            self._note(source, "dropped", REFUSED, f"{origin}: {error}")
            return []
        if template := self._tokenizer.template:
            lost = {
                name for chat in sides for name in template.left_out(chat, include_reasoning=self._include_reasoning)
            }
            for name in sorted(lost):
                self._note(source, "left_out", name, origin)
        return rendered

    def render_pair(self, source: int, origin: str, chosen: Chat, rejected: Chat) -> list[TokenizedChat]:
        """One sequence for each side. If the template splits a side, the sequence with its first answer is taken."""
        sides = self.render(source, origin, chosen, rejected)
        if any(len(parts) > 1 for parts in sides):
            self._note(source, "left_out", "the later answers of a pair", origin)
        return [parts[0] for parts in sides]

    def report(self) -> None:
        """Warns about what the template refused or left out, and fails if it refused too many chats."""
        for fault, count in self._faults.items():
            share = f"{count:,} of {self._seen:,} chats"
            first = self._first[fault]
            if fault != REFUSED:
                log.warning(f"Warning: the model's chat template leaves out {fault} in {share}, first at {first}")
            elif count > MAX_REFUSED * self._seen:
                raise UserError(f"{first}. It refuses {share}. Change those, or start from another model.")
            else:
                log.warning(f"Warning: {share} are dropped. The first is {first}")
