"""Initial weights with an induction head (Olsson et al., 2022): after "A B … A" it predicts B.

A small model would not find this circuit within a short run, since none of its parts pays without the others. It uses
the first channels of the residual stream:

  code      Each rare token has a random code here, in both the embedding and the head. A common token has none.
  previous  A convolution writes the start of the previous token's code here.

The first head of the last attention matches the current token's code against `previous`, and adds the code that it
finds there to `code`. If nothing matches, it spreads over the row, which favours every rare token seen so far.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.models.lfm2.settings import CODE_CHANNELS, MATCHED_CHANNELS, Lfm2Settings

EMBEDDING_CODE_RMS = 0.6
HEAD_CODE_NORM = 0.7
COPY_GAIN = 4
MATCH_SCORE = 20
"""The attention score of a perfect match."""
QUERY_KEY_SCALE = 8
"""QK-norm cancels it, so it only makes the optimiser's steps smaller by comparison."""


def add_induction_head(weights: Mapping[str, Tensor], settings: Lfm2Settings, rarity_V: Tensor) -> None:
    """Changes the weights in place. The embedding's last channel must be constant, and is used as a bias."""
    code = slice(CODE_CHANNELS)
    matched = slice(MATCHED_CHANNELS)
    previous = slice(CODE_CHANNELS, CODE_CHANNELS + MATCHED_CHANNELS)
    embedding_VD = weights["embed_tokens.weight"]
    codes = F.normalize(torch.randn(len(rarity_V), CODE_CHANNELS)) * rarity_V[:, None]
    embedding_VD[:, code] = codes * EMBEDDING_CODE_RMS * CODE_CHANNELS**0.5
    weights["lm_head.weight"][:, code] = codes * HEAD_CODE_NORM

    # Rows of a matrix that read a constant 1, or some channels, from the normalised residual stream.
    read = torch.eye(settings.width)
    one = read[-1] / F.rms_norm(embedding_VD, (settings.width,))[:, -1].mean()

    last = max(settings.attention_layers)
    convolution = f"blocks.{last - 1}.self_attn."
    first_gate, second_gate, inputs = weights[convolution + "in_proj.weight"].chunk(3)
    first_gate[matched] = second_gate[matched] = one
    inputs[matched] = read[matched]
    weights[convolution + "taps_KD"][:, matched] = torch.eye(settings.conv_size)[-2, :, None]
    weights[convolution + "conv_proj.weight"][:, matched] = read[previous].T

    # The match is in the head's last channels, which RoPE turns most slowly.
    attention = f"blocks.{last}.self_attn."
    slow = slice(settings.head_dim - MATCHED_CHANNELS - 1, settings.head_dim)
    for name, channels in (("q", matched), ("k", previous)):
        projection = weights[f"{attention}{name}_proj.weight"]
        projection[: settings.head_dim] = 0
        projection[slow] = QUERY_KEY_SCALE * torch.cat([read[channels], one[None]])
        weights[f"{attention}{name}_norm.weight"][slow] = (MATCH_SCORE / settings.head_dim**0.5) ** 0.5
    weights[attention + "v_proj.weight"][code] = read[code] * COPY_GAIN**0.5
    weights[attention + "o_proj.weight"][:, code] = read[code].T * COPY_GAIN**0.5
