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
from pipeline.tokenization.jinja import in_one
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
    leads_chats: bool = False
    """Whether what it puts before a text also stands before a chat in our layout."""
    trains_spacing: bool = False
    """Whether the white space after a turn's end token is trained, as it is in TRL."""


class ForeignTokenizer(HubTokenizer):
    def __init__(self, inner: tokenizers.Tokenizer, facts: Facts, template: str | None) -> None:
        super().__init__(inner)
        self._facts = facts
        self.vocab_size = max(self.vocab_size, facts.model_ids)
        vocabulary = inner.get_vocab()
        for ours, theirs in (facts.aliases | {END_OF_TEXT: facts.separator}).items():
            self.special_ids[ours] = vocabulary[theirs]
        self.template: ForeignTemplate | None = None
        if template:
            self.template = ForeignTemplate(template, inner.to_str(), facts.names, trains_spacing=facts.trains_spacing)

    def stop_ids(self, *, chat: bool) -> list[int]:
        ours = [self.special_ids[TURN_END]] if chat and not self.template and TURN_END in self.special_ids else []
        return list(dict.fromkeys([*ours, *self._facts.stops, self.end_of_text]))

    def lead(self) -> Ids:
        encoding = self._inner.encode("a")
        return np.array(encoding.ids[: encoding.special_tokens_mask.index(0)], dtype=np.int64)

    def chat_lead(self) -> Ids:
        return self.lead() if self._facts.leads_chats else super().chat_lead()

    def chat_markers(self) -> set[int]:
        """The tokens that frame its chats."""
        if self.template:
            return self.template.markers() | set(self.template.turn_ends())
        return {index for marker, index in self.special_ids.items() if marker != END_OF_TEXT}

    def save(self, folder: Path, chat: ChatStyle | None = None) -> None:
        names: dict[str, str | None] = dict.fromkeys(("eos_token", "pad_token"), self._facts.separator)
        # Its own template might write a start token that it never had.
        names |= {"bos_token": None if self.template else self._facts.separator, **self._facts.names}
        names |= {"eos_token": TURN_END} if chat and not self.template else {}
        ours = {"kind": KIND, "facts": asdict(self._facts)}
        template = self.template.text if self.template else None
        lead = self.decode(self.chat_lead())
        save_stock(folder, json.loads(self._inner.to_str()), ours, chat, names, template, lead)


def adopt(theirs: Any, stops: Sequence[int], *, chats: bool) -> ForeignTokenizer:
    """From a tokenizer of `transformers`. It gains our markers only where `chats` need them."""
    if not hasattr(theirs, "backend_tokenizer"):
        raise UserError("its tokenizer has no tokenizer.json, and cannot be converted to one")
    names = {key: token for key, token in theirs.special_tokens_map.items() if isinstance(token, str)}
    # A model that expects a start token has seen it before every document.
    starts = theirs.bos_token_id is not None and theirs.encode("a")[0] == theirs.bos_token_id
    has_ours = END_OF_TEXT in theirs.get_vocab() and not starts
    separator = END_OF_TEXT if has_ours else names.get("bos_token") or names.get("eos_token")
    if separator is None:
        raise UserError("its tokenizer has no token that starts or ends a text")
    template = in_one(theirs.chat_template) if theirs.chat_template else None
    description = json.loads(theirs.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    inner = tokenizers.Tokenizer.from_str(json.dumps(description if template else with_unescaping(description)))
    if chats and not template:
        add_markers(inner, [marker for marker in MARKERS if marker != END_OF_TEXT])
    ends = [] if theirs.eos_token_id is None else [theirs.eos_token_id]
    if template:
        ends = ForeignTemplate(template, inner.to_str(), names, trains_spacing=True).turn_ends() + ends
    facts = Facts(
        names, separator, [*ends, *stops], template is not None, leads_chats=template is None, trains_spacing=True
    )
    return ForeignTokenizer(inner, facts, template)


def load(folder: Path) -> ForeignTokenizer:
    facts = Facts(**read_versioned(folder / "tokenizer_config.json", "snakelm")["facts"])
    template = (folder / "chat_template.jinja").read_text(encoding="utf-8") if facts.own_template else None
    return ForeignTokenizer(tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), facts, template)
