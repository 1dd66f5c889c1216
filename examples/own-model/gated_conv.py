"""The family's settings. Snakemake reads them at every call, so they stand apart from torch."""

from pydantic import PositiveInt

from snakelm.settings import ModelSettings


class GatedConvSettings(ModelSettings):
    """A gated convolutional language model (Dauphin et al., 2017)."""

    module = "gated_conv_network"
    can_pack = False  # A convolution would reach from one chat into the next.

    kernel: PositiveInt = 4
    """The positions that one block sees."""

    def parameters(self, vocab_size: int) -> int:
        block = (2 * self.kernel + 1) * self.width**2 + self.width
        return self.layers * block + self.width + 2 * vocab_size * self.width
