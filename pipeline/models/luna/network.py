"""Luna, a language model over syllables. Its file format and vocabularies come from Jakub Sykała's Luna.

A token is a row of nine features, so a batch is [B, T, 9]. The input embedding mixes a syllable's own embedding with
one of its sound (onset, nucleus and coda) through a learned gate, and adds those of the other features.

  p(next token) = p(syllable | h) · p(flags | h, syllable)

The flags are the case, the space before and the end of the word. The heads that predict onset, nucleus, coda and kind
are auxiliary losses, and no part of the likelihood.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.config.syllables import FEATURES, FLAGS
from pipeline.devices.transfer import to_device
from pipeline.models.base import IGNORE, PLAIN, Chooser, ForwardOptions, Losses, Role
from pipeline.models.dense.network import DecoderStack, linear
from pipeline.models.luna import native
from pipeline.models.luna.settings import FLAG_CLASSES, LunaSettings
from pipeline.models.native.network import Network
from pipeline.tokenization import syllable as columns
from pipeline.tokenization.syllable import SyllableTokenizer
from pipeline.tokenization.syllable_ids import RowTokenizer

AUXILIARY_WEIGHT = 0.1
HEADS = (columns.SYLLABLE, columns.ONSET, columns.NUCLEUS, columns.CODA, columns.KIND)


def possible_flags(tokenizer: SyllableTokenizer) -> Tensor:
    """A mask [V, 12] of the combinations of flags that each syllable can have.

    Only letters have a case or continue a word, and white space and special tokens have no space before them.
    """
    kind_V1 = torch.from_numpy(tokenizer.table[:, columns.KIND, None].copy())
    long_V1 = torch.tensor([len(piece) > 1 for piece in tokenizer.pieces])[:, None]
    flags = torch.arange(FLAG_CLASSES)
    case = flags // 4
    space = flags // 2 % 2
    end = flags % 2
    folds = (space == 0) | ((kind_V1 != columns.WHITESPACE) & (kind_V1 != columns.SPECIAL))
    return torch.where(kind_V1 == columns.LETTERS, (case < 2) | long_V1, (case == 0) & (end == 1) & folds)


class Luna(DecoderStack):
    settings: LunaSettings
    table_V9: Tensor
    possible_V12: Tensor

    def __init__(self, settings: LunaSettings, tokenizer: RowTokenizer) -> None:
        super().__init__(settings.trunk)
        self.settings = settings
        width = settings.width
        if isinstance(tokenizer, SyllableTokenizer):  # Only generation needs to know what the ids spell.
            self.register_buffer("table_V9", torch.from_numpy(tokenizer.table).long(), persistent=False)
            self.register_buffer("possible_V12", possible_flags(tokenizer), persistent=False)
        self.sizes = list(tokenizer.sizes.values())
        self.syllable = nn.Embedding(tokenizer.vocab_size, width)
        part_sizes = self.sizes[columns.ONSET : columns.POSITION]
        self.parts = nn.ModuleList(nn.Embedding(size, width // 4) for size in part_sizes)
        self.features = nn.ModuleList(nn.Embedding(size, width) for size in self.sizes[columns.POSITION :])
        self.sound = linear(3 * width // 4, width)
        self.gate = linear(2 * width, width)
        self.dropout = nn.Dropout(settings.dropout)
        self.head_sizes = [self.sizes[column] for column in HEADS]
        sizes = [sum(self.head_sizes)] if settings.fuse_output_heads else self.head_sizes
        self.heads = nn.ModuleList(nn.Linear(width, size, bias=False) for size in sizes)
        self.flags_hidden = linear(2 * width, width)
        self.flags_out = nn.Linear(width, math.prod(tokenizer.sizes[name] for name in FLAGS), bias=False)
        self._initialise()

    def flags_of(self, rows: Tensor) -> Tensor:
        """The class of each token's combination of flags."""
        case_and_space = rows[..., columns.CASE] * self.sizes[columns.SPACE_BEFORE] + rows[..., columns.SPACE_BEFORE]
        return case_and_space * self.sizes[columns.WORD_END] + rows[..., columns.WORD_END]

    def _initialise(self) -> None:
        settings = self.settings
        sizes = dict.fromkeys(("syllable", "parts"), settings.embedding_std) | {"features": 0.1}
        sizes |= dict.fromkeys(("heads", "flags_out"), 1e-3)
        for name, weight in self.named_parameters():
            if settings.init_std and weight.ndim == 2:
                residual = name.endswith(("o_proj.weight", "down_proj.weight"))
                nn.init.normal_(weight, std=settings.init_std / (2 * settings.layers if residual else 1) ** 0.5)
            elif std := sizes.get(name.partition(".")[0]):
                nn.init.normal_(weight, std=std)

    def _head_weights(self) -> list[Tensor]:
        weights = [head.get_parameter("weight") for head in self.heads]
        return list(weights[0].split(self.head_sizes)) if self.settings.fuse_output_heads else list(weights)

    def _hidden(
        self, rows_BT9: Tensor, documents_BT: Tensor | None, cache: Any, options: ForwardOptions = PLAIN
    ) -> Tensor:
        identity = self.syllable(rows_BT9[..., columns.SYLLABLE])
        sound = self.sound(torch.cat([part(rows_BT9[..., columns.ONSET + i]) for i, part in enumerate(self.parts)], -1))
        gate = torch.sigmoid(self.gate(torch.cat([identity, sound], dim=-1)))
        x_BTD = gate * identity + (1 - gate) * sound
        for index, feature in enumerate(self.features):
            x_BTD = x_BTD + feature(rows_BT9[..., columns.POSITION + index])
        return self.transform(self.dropout(x_BTD), documents_BT, cache, options)

    def _flags_input(self, hidden: Tensor, syllables: Tensor) -> Tensor:
        return F.silu(self.flags_hidden(torch.cat([hidden, self.syllable(syllables)], dim=-1)))

    def forward(
        self, tokens_BT: Tensor, documents_BT: Tensor | None, targets_BT: Tensor, options: ForwardOptions = PLAIN
    ) -> Losses:
        hidden_BTD = self._hidden(tokens_BT, documents_BT, None, options)
        syllables_BT = targets_BT[..., columns.SYLLABLE]

        def loss(hidden: Tensor, weight: Tensor, targets: Tensor, *, ids: bool = False) -> Losses:
            return options.head_loss(hidden, weight, targets.masked_fill(syllables_BT == IGNORE, IGNORE), ids=ids)

        terms: dict[str, Losses] = {
            FEATURES[column]: loss(hidden_BTD, weight, targets_BT[..., column], ids=column == columns.SYLLABLE)
            for column, weight in zip(HEADS, self._head_weights(), strict=True)
        }
        known = to_device(syllables_BT.clamp(min=0), hidden_BTD.device)
        terms["flags"] = loss(self._flags_input(hidden_BTD, known), self.flags_out.weight, self.flags_of(targets_BT))
        auxiliary = torch.stack([term.total for name, term in terms.items() if name not in ("syllable", "flags")])
        total = terms["syllable"].total + terms["flags"].total + AUXILIARY_WEIGHT * auxiliary.mean()
        extras = {f"loss_{name}": term.total for name, term in terms.items()}
        return Losses(total, terms["syllable"].nll_BT + terms["flags"].nll_BT, extras, terms["syllable"].logits_BTV)

    def logits(self, tokens_BT: Tensor, documents_BT: Tensor | None = None, cache: Any = None) -> Tensor:
        """The logits of the next syllable."""
        return F.linear(self._hidden(tokens_BT, documents_BT, cache), self._head_weights()[0]).float()

    def states(self, tokens_BT: Tensor, cache: Any) -> Tensor:
        return self._hidden(tokens_BT, None, cache)

    def state_logits(self, states_BD: Tensor) -> Tensor:
        return F.linear(states_BD, self._head_weights()[0])

    def next_tokens(self, states_BD: Tensor, last_B: Tensor, choosers: Sequence[Chooser]) -> Tensor:
        """Samples the syllable, then its flags, and looks up the other features."""
        syllables_B = super().next_tokens(states_BD, last_B, choosers).to(states_BD.device)
        scores = self.flags_out(self._flags_input(states_BD, syllables_B)).float()
        scores = scores.masked_fill(~self.possible_V12[syllables_B], -torch.inf).cpu()
        flags_B = torch.tensor([choose(row, ids=False) for choose, row in zip(choosers, scores, strict=True)])
        rows_B9 = self.table_V9[syllables_B].cpu()
        following_B = (last_B[:, columns.POSITION] + 1).clamp(max=columns.LAST_POSITION)
        rows_B9[:, columns.POSITION] = following_B * (1 - last_B[:, columns.WORD_END])
        rows_B9[:, columns.CASE] = flags_B // 4
        rows_B9[:, columns.SPACE_BEFORE] = flags_B // 2 % 2
        rows_B9[:, columns.WORD_END] = flags_B % 2
        return rows_B9

    def native_network(self) -> Network:
        return native.network(self, HEADS, AUXILIARY_WEIGHT)

    def roles(self) -> dict[str, Role]:
        special = dict.fromkeys(("syllable", "parts", "features"), Role.EMBEDDING)
        special |= dict.fromkeys(("heads", "flags_out"), Role.HEAD)
        return {name: special.get(name.partition(".")[0], role) for name, role in super().roles().items()}


def build(settings: LunaSettings, tokenizer: RowTokenizer) -> Luna:
    return Luna(settings, tokenizer)
