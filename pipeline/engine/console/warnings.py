"""The warnings of a run. Shards and experiments often give the same one."""

import re
from collections import defaultdict

SHOWN_OF_A_KIND = 3


class Warnings:
    def __init__(self) -> None:
        self._kinds: dict[str, dict[str, str]] = defaultdict(dict)
        """Texts that differ only in their numbers, each with the job that first gave it."""

    def add(self, job: str, text: str) -> bool:
        """Whether it is worth a line."""
        kind = self._kinds[re.sub(r"\d[\d,.]*", "0", text)]
        if text in kind:
            return False
        kind[text] = job
        return len(kind) <= SHOWN_OF_A_KIND

    def lines(self) -> list[str]:
        lines = []
        for kind in self._kinds.values():
            lines += [f"[{job}] {text}" for text, job in list(kind.items())[:SHOWN_OF_A_KIND]]
            if len(kind) > SHOWN_OF_A_KIND:
                lines[-1] += f" ({len(kind) - SHOWN_OF_A_KIND:,} more like this are in the stage's logs.)"
        return lines
