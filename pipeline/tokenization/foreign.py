"""The tokenizer that comes with another tool's model. It keeps its own chat template, or gains ours."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from pipeline.errors import UserError
from pipeline.store.manifests import read_versioned
from pipeline.tokenization.base import END_OF_TEXT, MARKERS, TURN_END, ChatStyle, TokenIds
from pipeline.tokenization.hub import HubTokenizer, add_markers
from pipeline.tokenization.jinja import in_one
from pipeline.tokenization.templates import ForeignTemplate
from pipeline.tokenization.transformers_files import escapable, save_for_transformers, with_unescaping

KIND = "foreign"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
"""What `AutoProcessor` needs beside the tokenizer, for a model that also reads images or sound."""


@dataclass(frozen=True)
class ForeignMetadata:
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
    added_words: list[int] = field(default_factory=list)
    """The added tokens that are no markers, such as a user's labels. In any text they are encoded as their ids."""


def _as_words(description: dict[str, Any], ids: Collection[int]) -> dict[str, Any]:
    """Only special tokens are escaped in a user's text, and hidden in an answer."""
    added = [token | {"special": False} if token["id"] in ids else token for token in description["added_tokens"]]
    return description | {"added_tokens": added}


class ForeignTokenizer(HubTokenizer):
    def __init__(
        self,
        inner: tokenizers.Tokenizer,
        facts: ForeignMetadata,
        template: str | None,
        processor: Mapping[str, bytes] | None = None,
    ) -> None:
        """`processor` holds the content of the `PROCESSOR_FILES` that it came with."""
        self._original = inner
        if facts.added_words:
            inner = tokenizers.Tokenizer.from_str(json.dumps(_as_words(json.loads(inner.to_str()), facts.added_words)))
        super().__init__(inner)
        self._facts = facts
        self._processor = processor or {}
        self.added_words = facts.added_words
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

    def bos_ids(self) -> TokenIds:
        encoding = self._inner.encode("a")
        return np.array(encoding.ids[: encoding.special_tokens_mask.index(0)], dtype=np.int64)

    def chat_bos_ids(self) -> TokenIds:
        return self.bos_ids() if self._facts.leads_chats else super().chat_bos_ids()

    def chat_markers(self) -> set[int]:
        """The tokens that frame its chats."""
        if self.template:
            return self.template.markers() | set(self.template.turn_ends())
        return {index for marker, index in self.special_ids.items() if marker != END_OF_TEXT}

    def spellings(self, ids: Sequence[int]) -> list[list[int]]:
        """For each of these added tokens, the learnt pieces that spell it."""
        learnt = tokenizers.Tokenizer.from_str(json.dumps(json.loads(self._inner.to_str()) | {"added_tokens": []}))
        return [learnt.encode(self._added[index], add_special_tokens=False).ids for index in ids]

    def save(self, folder: Path, chat: ChatStyle | None = None) -> None:
        names: dict[str, str | None] = dict.fromkeys(("eos_token", "pad_token"), self._facts.separator)
        # Its own template might write a start token that it never had.
        names |= {"bos_token": None if self.template else self._facts.separator, **self._facts.names}
        names |= {"eos_token": TURN_END} if chat and not self.template else {}
        ours = {"kind": KIND, "facts": asdict(self._facts)}
        template = self.template.text if self.template else None
        lead = self.decode(self.chat_bos_ids())
        description = json.loads(self._original.to_str())
        markers = escapable(_as_words(description, self.added_words))
        save_for_transformers(folder, description, ours, chat, names, template, lead, markers)
        for name, content in self._processor.items():
            (folder / name).write_bytes(content)


def _added_words(theirs: Any, description: dict[str, Any], names: Mapping[str, str], stops: Sequence[int]) -> list[int]:
    """No file says who added a token. A user's are outside the learnt vocabulary, and no template writes them.

    Of those, a special token that comes before one of the markers is the model maker's, unless it is listed as extra.
    """
    learnt = {entry if isinstance(entry, str) else entry[0] for entry in description["model"]["vocab"]}
    template = in_one(theirs.chat_template or "")
    named = {*MARKERS, *names.values()}
    added = [token for token in description["added_tokens"] if token["content"].strip()]
    markers = {token["id"] for token in added if token["content"] in named or token["content"] in template}
    markers |= set(stops)
    last_marker = max(markers - {theirs.pad_token_id}, default=-1)  # Users often add a token for padding too.
    extra = set(map(str, theirs.extra_special_tokens))
    return [
        token["id"]
        for token in added
        if token["id"] not in markers and token["content"] not in learnt
        if not token["special"] or token["id"] > last_marker or token["content"] in extra
    ]


def adopt(
    theirs: Any, stops: Sequence[int], *, chats: bool, processor: Mapping[str, bytes] | None = None
) -> ForeignTokenizer:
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
    facts = ForeignMetadata(
        names,
        separator,
        [*ends, *stops],
        template is not None,
        leads_chats=template is None,
        trains_spacing=True,
        added_words=_added_words(theirs, description, names, stops),
    )
    return ForeignTokenizer(inner, facts, template, processor)


def load(folder: Path) -> ForeignTokenizer:
    facts = ForeignMetadata(**read_versioned(folder / "tokenizer_config.json", "snakelm")["facts"])
    template = (folder / "chat_template.jinja").read_text(encoding="utf-8") if facts.own_template else None
    processor = {name: (folder / name).read_bytes() for name in PROCESSOR_FILES if (folder / name).is_file()}
    return ForeignTokenizer(tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), facts, template, processor)
