"""Settings of the aids to generation. They stand under `model:`, and a model folder keeps them as its defaults."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveInt

from pipeline.config.base import Settings


class SpanInferenceSettings(Settings):
    """Speculative decoding: drafts are spans that the prompt or the output had before. The text stays the same."""

    enabled: bool = False
    """Chimera turns it on."""
    bank_entries: PositiveInt = 524_288
    """The most contexts that are remembered."""
    bank_max_tokens: PositiveInt = 8
    """The longest draft."""


class GrammarSettings(Settings):
    """A token mask that tracks brackets, double quotes and code fences."""

    enabled: bool = True
    """Off, it masks nothing in any mode."""
    mode: Literal["plain_text", "balanced"] = "plain_text"
    """`balanced` forbids a token that closes the wrong thing. `plain_text` masks nothing."""


class DebtLedgerSettings(Settings):
    """In grammar mode `balanced`, makes the model close what it has opened before it ends."""

    enabled: bool = True
    """Off, a text may end with items open."""
    max_outstanding: PositiveInt = 64
    """With so many items open, no more may be opened."""
    pressure_weight: NonNegativeFloat = 0.3
    """A token that closes the last item gains this in its logit, per open item."""
