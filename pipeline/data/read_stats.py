"""Collects what reading a source found and left out, so that each note or warning is printed once."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from pipeline.config.data_roles import DATA_ROLES, Use
from pipeline.data.records import NAMES_SHOWN, FileTally
from pipeline.data.schemas.fields import has_content, text_length

KEYS_SHOWN = 30
MAX_KEYS = 1000
# Those of ChatML, Llama, Gemma, Phi and Zephyr.
_CHAT_MARKER = re.compile(
    r"<\|(?:im_start|im_end|start_header_id|eot_id|user|assistant)\|>|\[/?INST\]|<(?:start|end)_of_turn>"
)
_HELD_OUT_NAME = re.compile(r"(?:^|[\W_])(?:val|valid|validation|dev|test|eval)(?:[\W_\d]|$)", re.IGNORECASE)
DATA_FORMATS = ("text", "json", "jsonl", "csv", "tsv", "parquet")


@dataclass
class ReadStats:
    formats: Counter[str] = field(default_factory=Counter)
    encodings: FileTally = field(default_factory=FileTally)
    schemas: Counter[str] = field(default_factory=Counter)
    skipped: FileTally = field(default_factory=FileTally)
    splits: FileTally = field(default_factory=FileTally)
    """The data files, counted as `held out` if their names suggest that (test.jsonl), and else as `other`."""
    unused: Counter[str] = field(default_factory=Counter)
    """For each key that was not used, by its dotted path, the number of records that have it."""
    unused_chars: int = 0
    """The number of characters under the unused keys."""
    are_unused_harmless: bool = False
    """Whether the unused keys need no warning: the user chose the columns, or they are ids or short metadata."""
    remedies: dict[str, tuple[int, str]] = field(default_factory=dict)
    """For each kind of unused key: the length of the longest value so far, and advice on how to use that key."""
    markers: Counter[str] = field(default_factory=Counter)
    unseen_text: list[str] = field(default_factory=list)
    """The columns of RL problems that hold sentences but are not part of the prompt."""
    counted_from_one: list[str] = field(default_factory=list)
    """The files whose answers count the choices from 1."""

    def note_file(self, name: str, kind: str) -> None:
        if kind in DATA_FORMATS:
            self.splits.add("held out" if _HELD_OUT_NAME.search(name) else "other", name)

    def add_unused_key(self, key: str) -> None:
        """Counts an unused key.

        Beyond `MAX_KEYS` different ones, as where keys are names, they are counted together.
        """
        self.unused[key if key in self.unused or len(self.unused) < MAX_KEYS else "(further keys)"] += 1

    def add_key_outside_records(self, key: str, value: Any) -> None:
        """Counts a key that a JSON file has beside its list of records."""
        if has_content(value):
            self.add_unused_key(key)
            self.unused_chars += text_length(value)
            self.remedies["outside"] = (
                0,
                "A key beside a file's list of records is not read. To use it, move it to a file of its own.",
            )

    def look_for_chat_markers(self, text: str) -> None:
        """Notices a text to which a chat template was applied already. Such a text has a marker near its start."""
        start = text[:500]
        if ("<" in start or "INST]" in start) and _CHAT_MARKER.search(start):
            self.markers.update(set(_CHAT_MARKER.findall(text)))

    def guessed_encodings(self) -> str:
        """Describes the files that are not in UTF-8, as in `a.txt as cp1252`."""
        encodings = self.encodings
        others = [name for name in encodings.counts if name not in ("ascii", "utf-8", "utf-8-sig")]
        return "; ".join(f"{encodings.names(name)} as {name}" for name in others)

    def _unused_keys(self) -> str:
        keys = [f"{key} ({count:,})" for key, count in self.unused.most_common()]
        rest = f", and {len(keys) - KEYS_SHOWN} more that the manifest lists" if len(keys) > KEYS_SHOWN else ""
        return f"keys that were not used: {', '.join(keys[:KEYS_SHOWN])}{rest}"

    def notes(self) -> list[str]:
        """What the user should know, but need not act on."""
        found = []
        if self.unused and self.are_unused_harmless:
            found.append(self._unused_keys())
        if files := self.counted_from_one:
            names = ", ".join(files[:NAMES_SHOWN]) + (", …" if len(files) > NAMES_SHOWN else "")
            found.append(f"the answers in {names} are read as counting the choices from 1")
        return found

    def warnings(self, target_schema: str) -> list[str]:
        found = []
        if self.skipped.counts:
            found.append(f"skipped {self.skipped}")
        if self.unused and not self.are_unused_harmless and target_schema != "problems":  # A reward may use them.
            # The advice that ends in a line to paste comes last.
            ways = " ".join(self.remedies[kind][1] for kind in sorted(self.remedies, key="column".__eq__))
            found.append(f"{self._unused_keys()}. {ways}")
        if self.unseen_text:
            ways = " ".join(way for _, way in self.remedies.values())
            found.append(f"the model doesn't see the text in {', '.join(self.unseen_text)}; only a reward can. {ways}")
        if self.markers:
            harm = "are trained as plain text" if target_schema == "text" else "stay plain text"
            found.append(
                f"{max(self.markers.values()):,} records hold the markers of a chat template "
                f"({', '.join(sorted(self.markers))}), which {harm}. Give the chats as messages, without them."
            )
        trained = (role for role in DATA_ROLES.values() if role.use is Use.TRAINING and role.schema == target_schema)
        if self.splits.counts["held out"] and self.splits.counts["other"] and (role := next(trained, None)):
            key = f", and name a validation file as {role.validation.key}" if role.validation else ""
            found.append(
                f"trains on {self.splits.counts['held out']} files whose names say that they are held out "
                f"({self.splits.names('held out')}). List them under the source's exclude{key}."
            )
        return found
