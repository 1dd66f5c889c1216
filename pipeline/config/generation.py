"""Settings of speculative and constrained decoding. They stand under `model:`, and a model folder keeps them."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveInt

from pipeline.config.base import Settings


class SpanInferenceSettings(Settings):
    """Speculative decoding, with drafts that are looked up in the text so far. It doesn't change the output."""

    enabled: bool = False
    """Whether to decode speculatively. Chimera does by default."""
    bank_entries: PositiveInt = 524_288
    """The most n-grams that are indexed."""
    bank_max_tokens: PositiveInt = 8
    """The most tokens in one draft."""


class GrammarSettings(Settings):
    """A token mask that tracks brackets, double quotes and code fences."""

    enabled: bool = True
    """If false, no token is masked in any mode."""
    mode: Literal["plain_text", "balanced"] = "plain_text"
    """`balanced` forbids a token that closes the wrong thing. `plain_text` masks nothing."""


class DebtLedgerSettings(Settings):
    """In grammar mode `balanced`, makes the model close what it has opened before it ends."""

    enabled: bool = True
    """If false, a text may end with a bracket, quote or fence still open."""
    max_outstanding: PositiveInt = 64
    """The deepest nesting that is allowed."""
    pressure_weight: NonNegativeFloat = 0.3
    """Added to the logit of a token that closes the innermost item, once for each open item."""
