"""`kind: hub`: the `tokenizer.json` of a Hub model or a local folder."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import tokenizers

from pipeline.config.tokenizers import HubTokenizerSettings
from pipeline.errors import UserError
from pipeline.tokenization.base import MARKERS, TURN_END, ChatStyle, Corpus, TokenIds, Tokenizer
from pipeline.tokenization.ranks import token_to_bytes
from pipeline.tokenization.transformers_files import Escaper, save_for_transformers, with_unescaping


class HubTokenizer(Tokenizer):
    def __init__(self, inner: tokenizers.Tokenizer) -> None:
        self._inner = inner
        inner.encode_special_tokens = True  # Their spelling in a document is text.
        self._added = {index: token.content for index, token in inner.get_added_tokens_decoder().items()}
        self.special_ids = {token: index for index, token in self._added.items() if token in MARKERS}
        self.vocab_size = max(inner.get_vocab().values()) + 1

    def encode(self, text: str) -> TokenIds:
        # Only the batch call releases the GIL.
        return np.array(self._inner.encode_batch_fast([text], add_special_tokens=False)[0].ids, dtype=np.int64)

    def marker(self, name: str) -> TokenIds:
        if name not in self.special_ids:
            raise UserError(
                f"the model has no id for {name}, since it was imported by a run without chats. "
                "Add data.chats to the config that names it as pretrain.init."
            )
        return super().marker(name)

    @cached_property
    def _marker_tokenizer(self) -> tuple[tokenizers.Tokenizer, Escaper]:
        description = self._inner.to_str()
        return tokenizers.Tokenizer.from_str(description), Escaper(json.loads(description))

    def encode_in_chat(self, text: str) -> TokenIds:
        inner, escape = self._marker_tokenizer
        ids = inner.encode(TURN_END + escape(text) + TURN_END, add_special_tokens=False).ids
        return np.array(ids[1:-1], dtype=np.int64)

    def decode_bytes(self, tokens: TokenIds | Sequence[int]) -> bytes:
        ids = np.asarray(tokens).tolist()
        if not isinstance(self._inner.decoder, tokenizers.decoders.ByteLevel):
            return str(self._inner.decode(ids, skip_special_tokens=False)).encode()
        return b"".join(
            self._added[i].encode() if i in self._added else token_to_bytes(self._inner.id_to_token(i) or "")
            for i in ids
        )

    def all_special_ids(self) -> set[int]:
        return {index for index, token in self._inner.get_added_tokens_decoder().items() if token.special}

    def save(self, folder: Path, chat: ChatStyle | None = None) -> None:
        save_for_transformers(folder, json.loads(self._inner.to_str()), {"kind": "hub"}, chat)


def add_markers(inner: tokenizers.Tokenizer, markers: Sequence[str]) -> None:
    inner.add_special_tokens([tokenizers.AddedToken(marker, special=True, normalized=False) for marker in markers])


def _fetch(settings: HubTokenizerSettings) -> Path:
    local = Path(settings.name)
    if local.exists():
        return local / "tokenizer.json" if local.is_dir() else local
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(settings.name, "tokenizer.json", revision=settings.revision))


def build(settings: HubTokenizerSettings, corpus: Corpus) -> HubTokenizer:
    try:
        # Without the post-processor, `transformers` cannot add a second BOS token.
        description = with_unescaping(json.loads(_fetch(settings).read_bytes())) | {"post_processor": None}
        inner = tokenizers.Tokenizer.from_str(json.dumps(description))
    except Exception as error:  # Both libraries raise bare exceptions.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"tokenizer.name: cannot load the tokenizer.json of '{settings.name}': {reason}") from None
    add_markers(inner, MARKERS)
    return HubTokenizer(inner)


def load(folder: Path) -> HubTokenizer:
    return HubTokenizer(tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")))
