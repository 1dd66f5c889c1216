"""What reading a source found and left out, to be told once."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from pipeline.data.records import NAMES_SHOWN, FileTally
from pipeline.data.schemas.fields import all_text, has_content

KEYS_SHOWN = 30
MAX_KEYS = 1000
# Those of ChatML, Llama, Gemma, Phi and Zephyr.
_MARKER = re.compile(
    r"<\|(?:im_start|im_end|start_header_id|eot_id|user|assistant)\|>|\[/?INST\]|<(?:start|end)_of_turn>"
)
_HELD_OUT = re.compile(r"(?:^|[\W_])(?:val|valid|validation|dev|test|eval)(?:[\W_\d]|$)", re.IGNORECASE)
DATA_FORMATS = ("text", "json", "jsonl", "csv", "tsv", "parquet")
KEYS_TO_HOLD_OUT = {"text": "data.validation", "chats": "data.chat_validation", "problems": "data.problem_validation"}


@dataclass
class ReadStats:
    formats: Counter[str] = field(default_factory=Counter)
    encodings: FileTally = field(default_factory=FileTally)
    schemas: Counter[str] = field(default_factory=Counter)
    skipped: FileTally = field(default_factory=FileTally)
    splits: FileTally = field(default_factory=FileTally)
    """The data files, as `held out` or `other` by their names."""
    unused: Counter[str] = field(default_factory=Counter)
    """The records that have each key, by its dotted path."""
    unused_chars: int = 0
    """The text under those keys."""
    are_unused_harmless: bool = False
    """The user chose the columns, or the unused ones are ids or short metadata."""
    remedies: dict[str, tuple[int, str]] = field(default_factory=dict)
    """By the kind of key: the length of the longest value so far, and the way to use that one."""
    markers: Counter[str] = field(default_factory=Counter)
    unseen_text: list[str] = field(default_factory=list)
    """The columns of problems that hold sentences, and are not in the prompt."""
    counted_from_one: list[str] = field(default_factory=list)
    """The files that number their choices so."""

    def note_file(self, name: str, kind: str) -> None:
        if kind in DATA_FORMATS:
            self.splits.add("held out" if _HELD_OUT.search(name) else "other", name)

    def leave(self, key: str) -> None:
        """Where keys are data, such as names, only so many are told apart."""
        self.unused[key if key in self.unused or len(self.unused) < MAX_KEYS else "(further keys)"] += 1

    def leave_outside(self, key: str, value: Any) -> None:
        """A key beside the list of a file's records."""
        if has_content(value):
            self.leave(key)
            self.unused_chars += sum(map(len, all_text(value)))
            self.remedies["outside"] = (
                0,
                "What stands beside a file's list of records is used only in a file of its own.",
            )

    def look_for_markers(self, text: str) -> None:
        """A text that was rendered has one near its start."""
        start = text[:500]
        if ("<" in start or "INST]" in start) and _MARKER.search(start):
            self.markers.update(set(_MARKER.findall(text)))

    def guessed_encodings(self) -> str:
        """The files that are not in UTF-8."""
        encodings = self.encodings
        others = [name for name in encodings.counts if name not in ("ascii", "utf-8", "utf-8-sig")]
        return "; ".join(f"{encodings.names(name)} as {name}" for name in others)

    def _unused_keys(self) -> str:
        keys = [f"{key} ({count:,})" for key, count in self.unused.most_common()]
        rest = f", and {len(keys) - KEYS_SHOWN} more that the manifest lists" if len(keys) > KEYS_SHOWN else ""
        return f"keys that were not used: {', '.join(keys[:KEYS_SHOWN])}{rest}"

    def notes(self) -> list[str]:
        """What is worth telling, and needs nothing done."""
        found = []
        if self.unused and self.are_unused_harmless:
            found.append(self._unused_keys())
        if files := self.counted_from_one:
            names = ", ".join(files[:NAMES_SHOWN]) + (", …" if len(files) > NAMES_SHOWN else "")
            found.append(f"the answers in {names} are read as counting the choices from 1, which fits more of them")
        return found

    def warnings(self, role: str) -> list[str]:
        found = []
        if self.skipped.counts:
            found.append(f"skipped {self.skipped}")
        if self.unused and not self.are_unused_harmless and role != "problems":  # A reward may use them.
            # A line to paste comes last.
            ways = " ".join(self.remedies[kind][1] for kind in sorted(self.remedies, key="column".__eq__))
            found.append(f"{self._unused_keys()}. {ways}")
        if self.unseen_text:
            ways = " ".join(way for _, way in self.remedies.values())
            found.append(f"the model doesn't see the text in {', '.join(self.unseen_text)}; only a reward can. {ways}")
        if self.markers:
            harm = "are trained as plain text" if role == "text" else "stay plain text"
            found.append(
                f"{max(self.markers.values()):,} records hold the markers of a chat template "
                f"({', '.join(sorted(self.markers))}), which {harm}. Give the chats as messages, without them."
            )
        if (
            self.splits.counts["held out"]
            and self.splits.counts["other"]
            and role in (*KEYS_TO_HOLD_OUT, "preferences")
        ):
            key = f", and name a validation file as {KEYS_TO_HOLD_OUT[role]}" if role in KEYS_TO_HOLD_OUT else ""
            found.append(
                f"trains on {self.splits.counts['held out']} files whose names say that they are held out "
                f"({self.splits.names('held out')}). List them under the source's exclude{key}."
            )
        return found
