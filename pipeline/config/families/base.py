"""What the settings of all families share."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import PositiveInt, model_validator

from pipeline.config.base import BadKeyError, Settings, suggestion


class ModelSettings(Settings):
    """What planning needs to know about a family. Planning imports no model code."""

    module: ClassVar[str]
    """Has `build(settings, tokenizer)`."""
    tokenizers: ClassVar[tuple[str, ...]] = ("bpe", "bytes", "tiktoken", "hub")
    """The kinds of tokenizer that fit. The first is the default."""
    can_pack: ClassVar[bool] = True
    """Whether document ids keep the chats in one row apart."""
    presets: ClassVar[dict[str, dict[str, Any]]]
    """Model keys by `size`. A preset may also carry defaults for other sections under `sections`."""
    default_shape: ClassVar[dict[str, Any]]
    """The keys without a preset."""

    arch: str
    size: str | None = None
    """A preset, or `auto` to fit `pretrain.minutes`. Explicit keys beat it."""
    layers: PositiveInt
    """Transformer blocks."""
    width: PositiveInt
    """The size of the residual stream."""
    max_seq_len: PositiveInt = 2048
    """The longest sequence that the model accepts."""

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        given = {key: value for key, value in values.items() if value is not None}
        size = str(given.get("size", "auto"))
        if size != "auto" and size not in cls.presets:
            raise BadKeyError("size", f"unknown size '{size}'. {suggestion(size, [*cls.presets, 'auto'])}")
        preset = cls.default_shape if size == "auto" else cls.presets[size]
        return cls.derive({key: value for key, value in preset.items() if key != "sections"} | given)

    @classmethod
    def derive(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Fill in the keys that follow from others."""
        if "heads" in cls.model_fields and isinstance(values["width"], int):
            return {"heads": max(2, values["width"] // 64)} | values
        return values

    def section_defaults(self, section: str) -> dict[str, Any]:
        """The preset's defaults for `tokenizer`, `pretrain` or `sft`."""
        return dict(self.presets.get(self.size or "", {}).get("sections", {}).get(section, {}))

    @classmethod
    def ladder(cls, seq_len: int) -> list[dict[str, Any]]:
        """The shapes that `size: auto` chooses from."""
        return [{key: value for key, value in preset.items() if key != "sections"} for preset in cls.presets.values()]

    @property
    def embedding_std(self) -> float:
        """The size of a new embedding's weights."""
        return 0.8

    def parameters(self, vocab_size: int) -> int:
        raise NotImplementedError

    def flops_per_token(self, vocab_size: int, seq_len: int) -> float:
        """Of a forward and a backward pass."""
        raise NotImplementedError
