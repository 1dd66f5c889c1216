"""The tokenizer of another tool's model. It keeps its own chat template, or gets our ChatML if it has none."""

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
from pipeline.tokenization.jinja import merge_named_templates
from pipeline.tokenization.templates import ForeignTemplate
from pipeline.tokenization.transformers_files import escapable_tokens, save_for_transformers, with_unescaping

KIND = "foreign"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
"""What `AutoProcessor` needs beside the tokenizer, for a model that also reads images or sound."""


@dataclass(frozen=True)
class ForeignMetadata:
    """What snakelm stores about such a tokenizer in `tokenizer_config.json`."""

    names: dict[str, str]
    """The named special tokens, such as `eos_token`, as the original tokenizer had them."""
    separator: str
    """The token that separates documents, in place of `<|endoftext|>`."""
    stops: list[int]
    """The EOS token ids."""
    own_template: bool
    aliases: dict[str, str] = field(default_factory=dict)
    """For each of our other special tokens, this tokenizer's own spelling."""
    model_ids: int = 0
    """The model's vocabulary size, if it is larger than the tokenizer's."""
    leads_chats: bool = False
    """Whether its BOS token also comes before a chat in our ChatML."""
    trains_spacing: bool = False
    """Whether the white space after a turn's EOS token is trained, as it is in TRL."""
    added_words: list[int] = field(default_factory=list)
    """The tokens that a user added, such as labels. They are encoded as their ids in any text."""


def _as_words(description: dict[str, Any], ids: Collection[int]) -> dict[str, Any]:
    """Marks these added tokens as not special, so that they are neither escaped in input nor hidden in output."""
    added = [token | {"special": False} if token["id"] in ids else token for token in description["added_tokens"]]
    return description | {"added_tokens": added}


class ForeignTokenizer(HubTokenizer):
    def __init__(
        self,
        inner: tokenizers.Tokenizer,
        metadata: ForeignMetadata,
        template: str | None,
        processor: Mapping[str, bytes] | None = None,
    ) -> None:
        """`processor` holds the content of the `PROCESSOR_FILES` that it came with."""
        self._original = inner
        if metadata.added_words:
            inner = tokenizers.Tokenizer.from_str(
                json.dumps(_as_words(json.loads(inner.to_str()), metadata.added_words))
            )
        super().__init__(inner)
        self._metadata = metadata
        self._processor = processor or {}
        self.added_words = metadata.added_words
        self.vocab_size = max(self.vocab_size, metadata.model_ids)
        vocabulary = inner.get_vocab()
        for marker, spelling in (metadata.aliases | {END_OF_TEXT: metadata.separator}).items():
            self.special_ids[marker] = vocabulary[spelling]
        self.template: ForeignTemplate | None = None
        if template:
            self.template = ForeignTemplate(
                template, inner.to_str(), metadata.names, trains_spacing=metadata.trains_spacing
            )

    def stop_ids(self, *, chat: bool) -> list[int]:
        ours = [self.special_ids[TURN_END]] if chat and not self.template and TURN_END in self.special_ids else []
        return list(dict.fromkeys([*ours, *self._metadata.stops, self.end_of_text]))

    def bos_ids(self) -> TokenIds:
        encoding = self._inner.encode("a")
        return np.array(encoding.ids[: encoding.special_tokens_mask.index(0)], dtype=np.int64)

    def chat_bos_ids(self) -> TokenIds:
        return self.bos_ids() if self._metadata.leads_chats else super().chat_bos_ids()

    def chat_markers(self) -> set[int]:
        """The ids of the special tokens that its chat format uses."""
        if self.template:
            return self.template.markers() | set(self.template.turn_ends())
        return {index for marker, index in self.special_ids.items() if marker != END_OF_TEXT}

    def spellings(self, ids: Sequence[int]) -> list[list[int]]:
        """For each of these added tokens, the ordinary token ids that spell its text."""
        learnt = tokenizers.Tokenizer.from_str(json.dumps(json.loads(self._inner.to_str()) | {"added_tokens": []}))
        return [learnt.encode(self._added[index], add_special_tokens=False).ids for index in ids]

    def save(self, folder: Path, chat: ChatStyle | None = None) -> None:
        names: dict[str, str | None] = dict.fromkeys(("eos_token", "pad_token"), self._metadata.separator)
        # A `bos_token` that it never had could change what its own template writes.
        names |= {"bos_token": None if self.template else self._metadata.separator, **self._metadata.names}
        names |= {"eos_token": TURN_END} if chat and not self.template else {}
        ours = {"kind": KIND, "facts": asdict(self._metadata)}
        template = self.template.text if self.template else None
        prefix = self.decode(self.chat_bos_ids())
        description = json.loads(self._original.to_str())
        markers = escapable_tokens(_as_words(description, self.added_words))
        save_for_transformers(folder, description, ours, chat, names, template, prefix, markers)
        for name, content in self._processor.items():
            (folder / name).write_bytes(content)


def _added_words(source: Any, description: dict[str, Any], names: Mapping[str, str], stops: Sequence[int]) -> list[int]:
    """Guesses which added tokens are a user's, since no file says so.

    They are outside the trained vocabulary, and the chat template never writes them. A special token with a lower id
    than a chat marker is the model maker's, unless it is listed in `extra_special_tokens`.
    """
    learnt = {entry if isinstance(entry, str) else entry[0] for entry in description["model"]["vocab"]}
    template = merge_named_templates(source.chat_template or "")
    named = {*MARKERS, *names.values()}
    added = [token for token in description["added_tokens"] if token["content"].strip()]
    markers = {token["id"] for token in added if token["content"] in named or token["content"] in template}
    markers |= set(stops)
    last_marker = max(markers - {source.pad_token_id}, default=-1)  # Users often add a token for padding too.
    extra = set(map(str, source.extra_special_tokens))
    return [
        token["id"]
        for token in added
        if token["id"] not in markers and token["content"] not in learnt
        if not token["special"] or token["id"] > last_marker or token["content"] in extra
    ]


def adopt(
    source: Any, stops: Sequence[int], *, chats: bool, processor: Mapping[str, bytes] | None = None
) -> ForeignTokenizer:
    """Wraps a `transformers` tokenizer. Our special tokens are added only for `chats`, if it has no chat template."""
    if not hasattr(source, "backend_tokenizer"):
        raise UserError("its tokenizer has no tokenizer.json, and cannot be converted to one")
    names = {key: token for key, token in source.special_tokens_map.items() if isinstance(token, str)}
    # A model that expects a BOS token has seen it before every document.
    starts = source.bos_token_id is not None and source.encode("a")[0] == source.bos_token_id
    has_ours = END_OF_TEXT in source.get_vocab() and not starts
    separator = END_OF_TEXT if has_ours else names.get("bos_token") or names.get("eos_token")
    if separator is None:
        raise UserError("its tokenizer has neither a BOS nor an EOS token")
    template = merge_named_templates(source.chat_template) if source.chat_template else None
    description = json.loads(source.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    inner = tokenizers.Tokenizer.from_str(json.dumps(description if template else with_unescaping(description)))
    if chats and not template:
        add_markers(inner, [marker for marker in MARKERS if marker != END_OF_TEXT])
    ends = [] if source.eos_token_id is None else [source.eos_token_id]
    if template:
        ends = ForeignTemplate(template, inner.to_str(), names, trains_spacing=True).turn_ends() + ends
    metadata = ForeignMetadata(
        names,
        separator,
        [*ends, *stops],
        template is not None,
        leads_chats=template is None,
        trains_spacing=True,
        added_words=_added_words(source, description, names, stops),
    )
    return ForeignTokenizer(inner, metadata, template, processor)


def load(folder: Path) -> ForeignTokenizer:
    metadata = ForeignMetadata(**read_versioned(folder / "tokenizer_config.json", "snakelm")["facts"])
    template = (folder / "chat_template.jinja").read_text(encoding="utf-8") if metadata.own_template else None
    processor = {name: (folder / name).read_bytes() for name in PROCESSOR_FILES if (folder / name).is_file()}
    return ForeignTokenizer(
        tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), metadata, template, processor
    )
