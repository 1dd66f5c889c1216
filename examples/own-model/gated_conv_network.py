"""The family's network. Shapes in names: B rows, T positions, D width."""

import torch
import torch.nn.functional as F
from gated_conv import GatedConvSettings
from torch import Tensor, nn

from snakelm.modeling import PLAIN, ForwardOptions, LanguageModel, Losses, Role, Tokenizer, check_length


class Block(nn.Module):
    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.kernel = kernel
        self.norm = nn.RMSNorm(width)
        self.convolution = nn.Linear(kernel * width, 2 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x_BTD: Tensor) -> Tensor:
        padded = F.pad(self.norm(x_BTD), (0, 0, self.kernel - 1, 0))
        windows = padded.unfold(1, self.kernel, 1).flatten(2)
        return x_BTD + self.out(F.glu(self.convolution(windows)))


class GatedConv(LanguageModel):
    def __init__(self, settings: GatedConvSettings, vocab_size: int) -> None:
        super().__init__()
        self.settings = settings
        self.embedding = nn.Embedding(vocab_size, settings.width)
        self.blocks = nn.ModuleList(Block(settings.width, settings.kernel) for _ in range(settings.layers))
        self.norm = nn.RMSNorm(settings.width)
        self.head = nn.Linear(settings.width, vocab_size, bias=False)
        nn.init.normal_(self.embedding.weight, std=settings.embedding_std)
        nn.init.normal_(self.head.weight, std=0.001)

    def hidden(self, tokens_BT: Tensor, options: ForwardOptions = PLAIN) -> Tensor:
        check_length(tokens_BT.shape[1], self.settings.max_seq_len)
        x_BTD = self.embedding(tokens_BT)
        for block in self.blocks:
            x_BTD = options.run_block(block, x_BTD)
        return self.norm(x_BTD)

    def forward(
        self, tokens_BT: Tensor, documents_BT: Tensor | None, targets_BT: Tensor, options: ForwardOptions = PLAIN
    ) -> Losses:
        return options.head_loss(self.hidden(tokens_BT, options), self.head.weight, targets_BT)

    def new_cache(self) -> list[Tensor]:
        """The simplest cache: the tokens so far."""
        return []

    def logits(
        self, tokens_BT: Tensor, documents_BT: Tensor | None = None, cache: list[Tensor] | None = None
    ) -> Tensor:
        seen = [] if cache is None else cache
        seen.append(tokens_BT)
        return self.head(self.hidden(torch.cat(seen, dim=1))[:, -tokens_BT.shape[1] :]).float()

    def roles(self) -> dict[str, Role]:
        roles = {name: Role.HIDDEN if weight.ndim == 2 else Role.GAIN for name, weight in self.named_parameters()}
        return roles | {"embedding.weight": Role.EMBEDDING, "head.weight": Role.HEAD}


def build(settings: GatedConvSettings, tokenizer: Tokenizer) -> GatedConv:
    return GatedConv(settings, tokenizer.vocab_size)
