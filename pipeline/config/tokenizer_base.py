"""What the settings of all tokenizers share."""

from pathlib import Path
from typing import ClassVar

from pipeline.config.base import Settings


class TokenizerSettings(Settings):
    """What planning needs to know about a kind of tokenizer."""

    module: ClassVar[str]
    """The module that has `build(settings, corpus)` and `load(folder)`."""
    learns: ClassVar[bool] = False
    """Whether it is trained on the text."""

    has_text: ClassVar[bool] = True
    """Whether it can turn token ids into text."""

    token_files: ClassVar[tuple[str, str, str]] = ("train", "val", ".bin")
    """The stems of its training and validation token files, and their suffix."""
    kept_with_tokens: ClassVar[bool] = False
    """Whether a folder of its token files holds the tokenizer too."""
    files: ClassVar[tuple[str, ...]] = ("tokenizer_config.json", "tokenizer.json", "chat_template.jinja")
    """The files that it is saved as."""

    kind: str

    @property
    def location(self) -> str | None:
        """The name or the local path that it is loaded from."""
        return None

    @property
    def suits_gguf(self) -> bool:
        """False where llama.cpp is known to split text differently."""
        return True

    def most_ids(self, minutes: float) -> int | None:
        """For a kind that chooses its own size: the largest vocabulary for a pretraining of this many minutes."""
        return None

    def stand_in(self, folder: Path) -> "TokenizerSettings | None":
        """For a kind that is kept with its token files: placeholder settings, if `folder` has the files but no
        tokenizer.
        """
        return None
