"""Engram (DeepSeek): a table of hashed n-gram embeddings, read at every position and gated by the residual stream.

More shapes in names: S hash functions, K the longest n-gram, M the size of all looked-up rows together.
"""

import itertools
import re
import unicodedata

import torch
from torch import Tensor, nn

from pipeline.models.moth.settings import MothSettings
from pipeline.models.norms import rms_norm
from pipeline.tokenization.base import Tokenizer

LEAST_AGREEMENT = 1e-6


def _normalized_text(token: bytes) -> str | bytes:
    text = token.decode(errors="replace")
    if "\ufffd" in text:
        return token
    letters = unicodedata.normalize("NFD", unicodedata.normalize("NFKC", text))
    plain = re.sub(r"[ \t\r\n]+", " ", "".join(c for c in letters if unicodedata.category(c) != "Mn").lower())
    return plain if plain == " " else plain.strip() or text


def compressed_ids(tokenizer: Tokenizer) -> Tensor:
    """Tokens that differ only in case, accents or spacing share an id. Ids are numbered by first appearance."""
    ids: dict[str | bytes, int] = {}
    keys = (_normalized_text(tokenizer.decode_bytes([token])) for token in range(tokenizer.vocab_size))
    return torch.tensor([ids.setdefault(key, len(ids)) for key in keys])


def look_back(ids_BT: Tensor, documents_BT: Tensor | None, reach: int, pad: Tensor) -> Tensor:
    """[B, T, reach]: at index k, the id k tokens earlier, or `pad` if that is before the row or in another document."""
    length = ids_BT.shape[1]
    sources_TK = torch.arange(length, device=ids_BT.device)[:, None] - torch.arange(reach, device=ids_BT.device)
    valid = (sources_TK >= 0)[None]
    sources_TK = sources_TK.clamp(min=0)
    if documents_BT is not None:
        valid = valid & (documents_BT[:, sources_TK] == documents_BT[:, :, None])
    return torch.where(valid, ids_BT[:, sources_TK], pad)


class Engram(nn.Module):
    multipliers: Tensor
    sizes_S: Tensor
    offsets_S: Tensor
    used_SK: Tensor

    def __init__(self, settings: MothSettings, block: int) -> None:
        super().__init__()
        sizes = settings.table_sizes()
        reach = max(settings.engram_orders)
        orders = torch.tensor(sorted(settings.engram_orders)).repeat_interleave(settings.engram_heads)
        draws = torch.randint(1, 2**30, (len(sizes), reach), generator=torch.Generator().manual_seed(1000 + block))
        self.register_buffer("multipliers", 2 * draws + 1)
        self.register_buffer("sizes_S", torch.tensor(sizes), persistent=False)
        self.register_buffer("offsets_S", torch.tensor([0, *itertools.accumulate(sizes[:-1])]), persistent=False)
        self.register_buffer("used_SK", torch.arange(reach) < orders[:, None], persistent=False)
        # A sparse gradient holds only the rows that a step read, however large the table is.
        self.table = nn.Embedding(sum(sizes), settings.engram_head_dim, sparse=True)
        self.w_k, self.w_v = (
            nn.Linear(len(sizes) * settings.engram_head_dim, settings.width, bias=False) for _ in "kv"
        )
        nn.init.normal_(self.table.weight, std=0.02)
        nn.init.zeros_(self.w_v.weight)

    def addresses(self, recent_BTK: Tensor) -> Tensor:
        """The table row of each hash function: (c_t·m_0 XOR c_(t−1)·m_1 XOR …) mod p, plus its table's offset."""
        products = (recent_BTK[:, :, None] * (self.multipliers * self.used_SK)).unbind(-1)
        mixed = products[0]
        for product in products[1:]:
            mixed = mixed ^ product
        return mixed % self.sizes_S + self.offsets_S

    def read(self, recent_BTK: Tensor) -> Tensor:
        return self.table(self.addresses(recent_BTK)).flatten(2)

    def forward(self, x_BTD: Tensor, rows_BTM: Tensor) -> Tensor:
        """σ(sign(a)·√|a|) · W_v·e, where e are the looked-up rows and a = ⟨RMSNorm(x), RMSNorm(W_k·e)⟩ / √D."""
        agreement = (rms_norm(x_BTD) * rms_norm(self.w_k(rows_BTM))).sum(-1, keepdim=True) / x_BTD.shape[-1] ** 0.5
        return torch.sigmoid(agreement.sign() * agreement.abs().clamp(min=LEAST_AGREEMENT).sqrt()) * self.w_v(rows_BTM)
