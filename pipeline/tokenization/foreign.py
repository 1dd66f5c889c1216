"""The tokenizer that comes with another tool's model. It keeps its own chat template, or gains ours."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from pipeline.errors import UserError
from pipeline.store.manifests import read_versioned
from pipeline.tokenization.base import END_OF_TEXT, MARKERS, TURN_END, ChatStyle, Ids
from pipeline.tokenization.hub import HubTokenizer, add_markers
from pipeline.tokenization.stock import save_stock, with_unescaping
from pipeline.tokenization.templates import ForeignTemplate

KIND = "foreign"


@dataclass(frozen=True)
class Facts:
    names: dict[str, str]
    """Such as `eos_token`, as the tokenizer had them."""
    separator: str
    """The token that stands for `<|endoftext|>`."""
    stops: list[int]
    own_template: bool
    aliases: dict[str, str] = field(default_factory=dict)
    """Its own spellings of our other markers."""
    model_ids: int = 0
    """Where its model has more ids than it uses."""


class ForeignTokenizer(HubTokenizer):
    def __init__(self, inner: tokenizers.Tokenizer, facts: Facts, template: str | None) -> None:
        super().__init__(inner)
        self._facts, self._text = facts, template
        self.vocab_size = max(self.vocab_size, facts.model_ids)
        vocabulary = inner.get_vocab()
        for ours, theirs in (facts.aliases | {END_OF_TEXT: facts.separator}).items():
            self.special_ids[ours] = vocabulary[theirs]
        self.template = ForeignTemplate(template, inner.to_str(), facts.names) if template else None

    def stop_ids(self, *, chat: bool) -> list[int]:
        ours = [self.special_ids[TURN_END]] if chat and not self.template and TURN_END in self.special_ids else []
        return list(dict.fromkeys([*ours, *self._facts.stops, self.end_of_text]))

    def lead(self) -> Ids:
        return np.array(self._inner.encode("").ids[:1], dtype=np.int64)

    def save(self, folder: Path, chat: ChatStyle | None = None) -> None:
        names = dict.fromkeys(("bos_token", "eos_token", "pad_token"), self._facts.separator) | self._facts.names
        names |= {"eos_token": TURN_END} if chat and not self.template else {}
        ours = {"kind": KIND, "facts": asdict(self._facts)}
        save_stock(folder, json.loads(self._inner.to_str()), ours, chat, names, self._text)


def adopt(theirs: Any, stops: Sequence[int], *, chats: bool) -> ForeignTokenizer:
    """From a tokenizer of `transformers`. It gains our markers only where `chats` need them."""
    if not hasattr(theirs, "backend_tokenizer"):
        raise UserError("its tokenizer has no tokenizer.json, and cannot be converted to one")
    names = {key: token for key, token in theirs.special_tokens_map.items() if isinstance(token, str)}
    separator = END_OF_TEXT if END_OF_TEXT in theirs.get_vocab() else names.get("bos_token") or names.get("eos_token")
    if separator is None:
        raise UserError("its tokenizer has no token that starts or ends a text")
    template = theirs.get_chat_template() if theirs.chat_template else None
    description = json.loads(theirs.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    inner = tokenizers.Tokenizer.from_str(json.dumps(description if template else with_unescaping(description)))
    if chats and not template:
        add_markers(inner, [marker for marker in MARKERS if marker != END_OF_TEXT])
    ends = [] if theirs.eos_token_id is None else [theirs.eos_token_id]
    if template:
        ends = ForeignTemplate(template, inner.to_str(), names).turn_ends() + ends
    return ForeignTokenizer(inner, Facts(names, separator, [*ends, *stops], template is not None), template)


def load(folder: Path) -> ForeignTokenizer:
    facts = Facts(**read_versioned(folder / "tokenizer_config.json", "snakelm")["facts"])
    template = (folder / "chat_template.jinja").read_text(encoding="utf-8") if facts.own_template else None
    return ForeignTokenizer(tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), facts, template)
