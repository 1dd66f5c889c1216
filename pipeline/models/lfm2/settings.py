"""Settings of LFM2."""

from collections.abc import Collection
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from pipeline.config.base import BadKeyError
from pipeline.models.dense.settings import DecoderSettings

ATTENTION_PERIOD = 3
# The channels of the residual stream that an induction head takes. See induction.py.
CODE_CHANNELS = 24
MATCHED_CHANNELS = 13
LEAST_INDUCTION_WIDTH = 96


class Lfm2Settings(DecoderSettings):
    """The dense decoder with a gated short convolution in most layers, saved as stock LFM2."""

    module = "pipeline.models.lfm2.network"
    linear_layers = ("in_proj", "q_proj", "k_proj", "v_proj", "out_proj", "w1", "w2", "w3", "embed_tokens", "lm_head")

    arch: Literal["lfm2"] = "lfm2"
    attention_layers: tuple[NonNegativeInt, ...] = Field(min_length=1)
    """The blocks, from 0, that have attention. By default the last one and every third before it."""
    conv_size: int = Field(3, ge=2)
    """The tokens that a convolution sees, the current one included."""

    @classmethod
    def derive(cls, values: dict[str, Any]) -> dict[str, Any]:
        values = super().derive(values)
        if not str(values.get("layers")).isdecimal():
            return values  # Field validation names the bad key.
        last = int(values["layers"]) - 1
        return {"attention_layers": tuple(range(last % ATTENTION_PERIOD, last + 1, ATTENTION_PERIOD))} | values

    @model_validator(mode="after")
    def _layers_fit(self) -> Self:
        if len(set(self.attention_layers) & set(range(self.layers))) < len(self.attention_layers):
            raise BadKeyError("attention_layers", f"must be distinct layers from 0 to {self.layers - 1}")
        if self.heads * self.head_dim != self.width:
            raise BadKeyError("head_dim", f"stock LFM2 needs heads × head_dim to be width ({self.width})")
        return self

    @classmethod
    def sizes_itself(cls, given: Collection[str]) -> bool:
        return super().sizes_itself(given) and "attention_layers" not in given

    @classmethod
    def ladder(cls, seq_len: int) -> list[dict[str, Any]]:
        # For equal time, 2 × 128 matched 3 × 96. At 3 × 128, a second attention cost 0.007 bits per byte.
        small = [(2, 64), (2, 96), (2, 128), (3, 128), (3, 160), (3, 192)]
        large = [(4, 256), (5, 320), (6, 384), (8, 512), (10, 640), (12, 768), (16, 1024), (20, 1280)]
        return [
            {"layers": layers, "width": width, "heads": width // 32, "intermediate_size": 2 * width}
            for layers, width in small
        ] + [{"layers": layers, "width": width} for layers, width in large]

    @property
    def induction_channels(self) -> int:
        """It needs a convolution before the last attention, and leaves the model most of its width."""
        last = max(self.attention_layers)
        has_layers = last > 0 and last - 1 not in self.attention_layers
        has_room = self.width >= LEAST_INDUCTION_WIDTH and self.head_dim >= CODE_CHANNELS
        return CODE_CHANNELS + MATCHED_CHANNELS if has_layers and has_room and self.has_own_head else 0

    @property
    def attention_count(self) -> int:
        return len(self.attention_layers)

    def _block_matrices(self) -> int:
        convolutions = self.layers - self.attention_count
        return super()._block_matrices() + convolutions * self.width * (4 * self.width + self.conv_size)
