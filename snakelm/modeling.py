"""What your own network or loss is made of. See docs/extending.md."""

from pipeline.models.attention import check_length
from pipeline.models.base import IGNORE, PLAIN, ForwardOptions, LanguageModel, Losses, Role
from pipeline.tokenization.base import Tokenizer
from pipeline.training.objectives import Inputs

__all__ = [
    "IGNORE",
    "PLAIN",
    "ForwardOptions",
    "Inputs",
    "LanguageModel",
    "Losses",
    "Role",
    "Tokenizer",
    "check_length",
]
