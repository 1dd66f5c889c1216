"""The base class of every model family's settings."""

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
    """Whether several chats can be packed into one row, kept apart by their document ids."""
    backends: ClassVar[tuple[str, ...]] = ("torch", "mezo")
    is_imported: ClassVar[bool] = False
    """Whether its weights were pretrained elsewhere, at length. They are fine-tuned at a lower learning rate."""
    native_step: ClassVar[bool] = False
    """Whether its network has a `native_network`, with which it trains and decodes in C++ kernels on a CPU."""
    mapped_model: ClassVar[str | None] = None
    """A class, as `module:Class`, that opens a saved folder for native decoding faster than the network loads."""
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
    """The optional dependency group (`snakelm[extra]`) that training needs."""
    needs_linux: ClassVar[str | None] = None
    """If it trains only on Linux: the reason and an alternative, for the error message."""
    operations_per_block: ClassVar[int] = 200
    """Roughly how many kernels a block's forward and backward pass launch, at any batch size."""
    repays_compiling: ClassVar[bool] = True
    """Whether `compile: auto` may compile it."""
    free_keys: ClassVar[set[str]] = {"span_inference", "grammar", "debt_ledger", "dropout"}
    """The keys that affect no weight's shape, which a config may therefore change for a model that it starts from."""
    sections: ClassVar[dict[str, dict[str, Any]]] = {}
    """The family's defaults for other config sections. A name like `pretrain with mezo` applies to one optimiser."""
    presets: ClassVar[dict[str, dict[str, Any]]] = {}
    """Model keys by `size`. A preset may also carry defaults for other sections under `sections`."""
    default_shape: ClassVar[dict[str, Any]] = {}
    """The model keys to use when the config names no preset."""

    arch: str
    size: Unkeyed[str | None] = None
    """A preset, or `auto` to fit `pretrain.minutes`. Explicit keys override it. docs/models.md has the defaults."""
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
        """The family's top-level modules. They and their imports are hashed into the key of each job that uses it."""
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
        """Sets `size` for a folder that names none, to the first preset that has this shape and training defaults."""
        values = flattened(self.dump())
        for name, preset in self.presets.items():
            shape = flattened({key: value for key, value in preset.items() if key != "sections"})
            if "sections" in preset and all(values[key] == shape[key] for key in shape):
                return self.model_copy(update={"size": name})
        return self

    def warmup(self, steps: int, rows: int) -> int:
        """The number of steps for `warmup: auto`, in a run of `steps` steps with `rows` rows each."""
        return min(max(10, steps // 100), steps // 5)

    def portable(self) -> "ModelSettings":
        """The settings of an equivalent model that needs no optional dependency. Only training uses the original."""
        return self

    @property
    def packs(self) -> bool:
        return self.can_pack

    @property
    def has_own_head(self) -> bool:
        """Whether it has one embedding and an untied output head of the same shape."""
        return True

    @property
    def induction_channels(self) -> int:
        """The first channels of the width, which the network's `add_induction_head` takes. 0 if it has none."""
        return 0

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
        """The standard deviation with which the embedding is initialised."""
        return 0.8

    @abstractmethod
    def parameters(self, vocab_size: int) -> int:
        """How many weights the model has."""

    @property
    def block_parameters(self) -> int:
        """The weights that every token is multiplied with, apart from the heads. `size: auto` goes by them."""
        return self.parameters(0)

    def flops_per_token(self, vocab_size: int, seq_len: int) -> float:
        """The FLOPs per token of a forward and a backward pass, for time estimates and for the report.

        This default counts the blocks and the head, but not the embedding lookup. A family adds its attention.
        """
        return 6.0 * (self.parameters(0) + vocab_size * self.width)
