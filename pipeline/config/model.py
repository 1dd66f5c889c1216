"""What the settings of all families share."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

from pydantic import PositiveInt, model_validator

from pipeline.config.base import BadKeyError, Settings, Unkeyed, flattened, merged, suggestion
from pipeline.config.generation import DebtLedgerSettings, GrammarSettings, SpanInferenceSettings


class ModelSettings(Settings):
    """What planning needs to know about a family. Planning imports no model code."""

    module: ClassVar[str | None] = None
    """The module that has `build(settings, tokenizer)`. By default that of this class."""
    tokenizers: ClassVar[tuple[str, ...]] = ("bpe", "bytes", "tiktoken", "hub")
    """The kinds of tokenizer that fit. The first is the default."""
    can_pack: ClassVar[bool] = True
    """Whether document ids keep the chats in one row apart."""
    backends: ClassVar[tuple[str, ...]] = ("torch", "mezo")
    native_step: ClassVar[str | None] = None
    """Its `NativeStep`, as `module:Class`."""
    takes_dropout: ClassVar[bool] = False
    """Whether its network has `set_dropout`."""
    can_shard: ClassVar[bool] = False
    """Whether FSDP can split it: every process runs each block once, and no gradient is sparse."""
    stock: ClassVar[bool] = False
    """Whether `transformers` loads its folders."""
    linear_layers: ClassVar[tuple[str, ...]] = ()
    """The names that `lora.targets` can take, where they are known."""
    ternary: ClassVar[bool] = False
    exports: ClassVar[tuple[str, ...]] = ()
    extra: ClassVar[str | None] = None
    """The extra of snakelm that training it needs."""
    needs_linux: ClassVar[str | None] = None
    """Why it cannot train elsewhere, and what can."""
    operations_per_block: ClassVar[int] = 200
    """The kernels that a block's two passes start, roughly, whatever their batch."""
    repays_compiling: ClassVar[bool] = True
    """Whether `compile: auto` may compile it."""
    free_keys: ClassVar[set[str]] = {"span_inference", "grammar", "debt_ledger", "dropout"}
    """They leave the weights' shapes alone, so a config may change them for a model that it starts from."""
    sections: ClassVar[dict[str, dict[str, Any]]] = {}
    """The family's defaults for other sections of the config. Those of `pretrain with mezo` hold for one optimiser."""
    presets: ClassVar[dict[str, dict[str, Any]]] = {}
    """Model keys by `size`. A preset may also carry defaults for other sections under `sections`."""
    default_shape: ClassVar[dict[str, Any]] = {}
    """The keys without a preset."""

    arch: str
    size: Unkeyed[str | None] = None
    """A preset, or `auto` to fit `pretrain.minutes`. Explicit keys beat it. With no shape, it follows the text."""
    layers: PositiveInt
    """Transformer blocks."""
    width: PositiveInt
    """The size of the residual stream."""
    max_seq_len: PositiveInt = 2048
    """The longest sequence that the model accepts."""
    span_inference: Unkeyed[SpanInferenceSettings] = SpanInferenceSettings()
    grammar: Unkeyed[GrammarSettings] = GrammarSettings()
    debt_ledger: Unkeyed[DebtLedgerSettings] = DebtLedgerSettings()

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
        return cls.derive(merged({key: value for key, value in preset.items() if key != "sections"}, given))

    @classmethod
    def derive(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Fill in the keys that follow from others."""
        if "heads" in cls.model_fields and isinstance(values.get("width"), int):
            return {"heads": max(2, values["width"] // 64)} | values
        return values

    @classmethod
    def network_module(cls) -> str:
        return cls.module or cls.__module__

    def modules(self) -> list[str]:
        """Where the family's code begins. A job that uses the family has these in its key."""
        named = [self.arch.partition(":")[0]] if ":" in self.arch else []
        return list(dict.fromkeys([*named, type(self).__module__, self.network_module()]))

    @classmethod
    def defaults_for(cls, seq_len: int) -> dict[str, Any]:
        """Model keys that follow from the pretraining length."""
        return {}

    def section_defaults(self, section: str, optimizer: object = None) -> dict[str, Any]:
        """The family's and the preset's defaults for `tokenizer` or a training stage."""
        preset = self.presets.get(self.size or "", {}).get("sections", {})
        defaults = self.sections.get(section, {}) | self.sections.get(f"{section} with {optimizer}", {})
        defaults |= preset.get(section, {})
        if "seq_len" in defaults:
            defaults["seq_len"] = min(defaults["seq_len"], self.max_seq_len)
        return defaults

    def with_preset(self) -> Self:
        """For a folder that names no `size`: the first preset of its shape that has a recipe."""
        values = flattened(self.dump())
        for name, preset in self.presets.items():
            shape = flattened({key: value for key, value in preset.items() if key != "sections"})
            if "sections" in preset and all(values[key] == shape[key] for key in shape):
                return self.model_copy(update={"size": name})
        return self

    def warmup(self, steps: int, rows: int) -> int:
        """The steps of `warmup: auto`, in a run with so many rows to a step."""
        return min(max(10, steps // 100), steps // 5)

    def portable(self) -> "ModelSettings":
        """The same function in a family that needs no extra, for all but training."""
        return self

    @property
    def packs(self) -> bool:
        return self.can_pack

    @property
    def has_own_head(self) -> bool:
        """Whether it has one embedding, and beside it one head of the same shape."""
        return True

    @property
    def has_tables(self) -> bool:
        """Whether any weight has the role `TABLE`."""
        return False

    @property
    def depth(self) -> int:
        """The most blocks whose activations a backward pass needs."""
        return self.layers

    @classmethod
    def sizes_itself(cls, given: Collection[str]) -> bool:
        """Whether a config with these model keys leaves the shape to the run, as `size: auto` does."""
        return False

    @classmethod
    def ladder(cls, seq_len: int) -> list[dict[str, Any]]:
        """The shapes that `size: auto` chooses from."""
        return [{key: value for key, value in preset.items() if key != "sections"} for preset in cls.presets.values()]

    @property
    def embedding_std(self) -> float:
        """The size of a new embedding's weights."""
        return 0.8

    @abstractmethod
    def parameters(self, vocab_size: int) -> int:
        """How many weights the model has."""

    def flops_per_token(self, vocab_size: int, seq_len: int) -> float:
        """Of a forward and a backward pass. It sets `minutes`' first guess, and the report's FLOPs.

        The blocks and the head count. The embedding is only looked up. A family with attention adds that.
        """
        return 6.0 * (self.parameters(0) + vocab_size * self.width)
