"""Settings of Chimera."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from pipeline.config.base import BadKeyError, Settings, Unkeyed, merged
from pipeline.config.model import ModelSettings

MINI_CHUNK = 16
WARMUP_ROWS = 200 * 2
PATTERN = "GD XM GD TM GD XM GD SK"
Span = tuple[NonNegativeInt, NonNegativeInt]


def _words(pattern: Any) -> Any:
    return pattern.replace(",", " ").split() if isinstance(pattern, str) else pattern


class MoeSettings(Settings):
    """The mixture of experts."""

    layers: tuple[NonNegativeInt, ...]
    """The layers that have it instead of a dense FFN. By default those with TM or SK."""
    n_routed_experts: PositiveInt = 8
    """Experts that the router chooses from."""
    n_shared_experts: NonNegativeInt = 1
    """Experts that every token takes."""
    num_experts_per_tok: PositiveInt = 2
    """Routed experts per token."""
    moe_intermediate_size: PositiveInt
    """An expert's hidden size. By default a quarter of `intermediate_size`."""


class DeltaNetSettings(Settings):
    """Gated DeltaNet."""

    chunk_size: PositiveInt = 64
    """Tokens per chunk, also for XM and SK. It changes the speed, and not the function."""


class XlstmSettings(Settings):
    """The mLSTM."""

    memory_size_per_head: tuple[PositiveInt, PositiveInt]
    """The sizes of a key and of a value. By default `head_dim`."""


class TitansSettings(Settings):
    """The Titans memory."""

    memory_depth: Literal[1, 2] = 2
    """Layers of the memory's network."""
    persistent_memory_slots: PositiveInt = 16
    """Learned vectors that every token attends to."""
    local_window_size: PositiveInt = 64
    """Tokens per segment, a multiple of 16. By default a quarter of `pretrain.seq_len`."""

    @field_validator("local_window_size")
    @classmethod
    def _whole_mini_chunks(cls, size: int) -> int:
        if size % MINI_CHUNK:
            raise ValueError(f"must be a multiple of {MINI_CHUNK}, the memory's mini-chunk; found {size}")
        return size


class LoopingSettings(Settings):
    """Which layers run several times. The three ranges are inclusive, and together cover all layers."""

    prelude: Span
    """Layers before the loop. By default the first quarter, and at most 4."""
    loop: Span
    """The looped layers."""
    coda: Span
    """Layers after the loop. By default as many as before it."""
    loop_range: tuple[PositiveInt, PositiveInt] = (1, 3)
    """Training draws the number of passes from this range."""
    loop_default: PositiveInt
    """The passes in evaluation. By default 2, or the nearest in `loop_range`."""


class EntropyValveSettings(Settings):
    """Chooses the passes for each prompt in generation, from the entropy of its next token."""

    enabled: Unkeyed[bool] = True
    """If false, generation always takes `loop_default` passes."""
    threshold_bits: Unkeyed[PositiveFloat] = 2.0
    """An entropy below half of this gets one pass, one below this gets two, and a higher one three."""
    cutoffs: Literal["threshold", "terciles"] | tuple[float, float] = "threshold"
    """`threshold`, two cut-offs in bits, or `terciles` to fit them to the validation data when the model is saved."""


class MultimodalSettings(Settings):
    """Kept so that the original's configs are read."""

    enabled: bool = False
    """Must be false."""

    @field_validator("enabled")
    @classmethod
    def _text_only(cls, enabled: bool) -> bool:
        if enabled:
            raise ValueError("Chimera is text-only here. Set it to false.")
        return enabled


def _preset(layers: int, width: int, heads: int, head_dim: int, intermediate_size: int) -> dict[str, Any]:
    return {
        "layers": layers,
        "width": width,
        "heads": heads,
        "head_dim": head_dim,
        "intermediate_size": intermediate_size,
    }


class ChimeraSettings(ModelSettings):
    """A looped model with ternary weights, four kinds of sequence mixer and a mixture of experts."""

    module = "pipeline.models.chimera.network"
    can_pack = False
    operations_per_block = 650
    repays_compiling = False  # Its loops over chunks unroll into graphs that take many minutes.
    ternary = native_step = True
    exports = ("packed",)
    free_keys = ModelSettings.free_keys | {"entropy_valve"}
    default_shape = _preset(28, 256, 4, 48, 512)
    presets = {
        "micro": _preset(8, 64, 2, 32, 128),
        "tiny": default_shape,
        "small": _preset(28, 512, 8, 48, 1024),
        "medium": _preset(28, 1024, 8, 96, 2048),
        "full": _preset(28, 2560, 40, 64, 6912)
        | {
            "moe": {"n_routed_experts": 16},
            "gated_deltanet": {"chunk_size": 256},
            "titans": {"persistent_memory_slots": 64},
            "looping": {"loop_range": (1, 6)},
        },
    }
    sections = {
        # Upstream takes 5,000 micro-batches of 2 rows: 8 to an update of AdamW, and one to an update of MeZO.
        "pretrain": {"steps": 625, "batch_size": 2, "grad_accum": 8, "short_rows": 0}
        | {"optimizer": "adamw", "lr": 1e-3, "schedule": "cosine"},
        "pretrain with mezo": {"steps": 5000, "grad_accum": 1},
        "sft": {"optimizer": "adamw", "schedule": "cosine"},
    }

    arch: Literal["chimera"] = "chimera"
    heads: PositiveInt
    """Heads of every mixer."""
    head_dim: PositiveInt
    """The size of a head."""
    intermediate_size: PositiveInt
    """The dense FFN's hidden size."""
    layer_pattern: Annotated[tuple[Literal["GD", "XM", "TM", "SK"], ...], BeforeValidator(_words)]
    """The mixers, repeated over the layers. By default `GD XM GD TM GD XM GD SK`."""
    rms_norm_eps: PositiveFloat = 1e-6
    """The ε of every norm."""
    initializer_range: PositiveFloat = 0.006
    """The standard deviation of new weights. A tied embedding takes at most 2 / `width`."""
    tie_word_embeddings: bool = True
    """Share one matrix between the embedding and the output head."""
    quantize_activations: bool = False
    """Round the inputs of ternary layers to 8 bits, in training and inference alike."""
    moe: MoeSettings
    gated_deltanet: DeltaNetSettings = DeltaNetSettings()
    xlstm: XlstmSettings
    titans: TitansSettings = TitansSettings()
    looping: LoopingSettings
    entropy_valve: EntropyValveSettings = EntropyValveSettings()
    multimodal: MultimodalSettings = MultimodalSettings()

    @classmethod
    def derive(cls, values: dict[str, Any]) -> dict[str, Any]:
        values = {"layer_pattern": PATTERN} | values
        try:
            layers = int(values["layers"])
            pattern = _words(values["layer_pattern"])
            edge = max(1, min(4, layers // 4))
            min_loops, max_loops = values.get("looping", {}).get("loop_range", (1, 3))
            spans = {"prelude": (0, edge - 1), "loop": (edge, layers - edge - 1), "coda": (layers - edge, layers - 1)}
            derived = {
                "moe": {
                    "layers": [index for index in range(layers) if pattern[index % len(pattern)] in ("TM", "SK")],
                    "moe_intermediate_size": max(1, int(values["intermediate_size"]) // 4),
                },
                "xlstm": {"memory_size_per_head": [values["head_dim"]] * 2},
                "looping": spans | {"loop_default": max(min_loops, min(2, max_loops))},
                "span_inference": {"enabled": True},
            }
        except (AttributeError, TypeError, ValueError):
            return values  # Field validation names the bad key.
        except ZeroDivisionError:
            raise BadKeyError("layer_pattern", "needs at least one of GD, XM, TM and SK") from None
        if layers < 3:
            raise BadKeyError("layers", f"a prelude, a loop and a coda need at least 3 layers, found {layers}")
        return merged(derived, values)

    @classmethod
    def defaults_for(cls, seq_len: int) -> dict[str, Any]:
        return {"titans": {"local_window_size": max(1, seq_len // 4 // MINI_CHUNK) * MINI_CHUNK}}

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        looping = self.looping
        moe = self.moe
        spans = [list(range(first, last + 1)) for first, last in (looping.prelude, looping.loop, looping.coda)]
        if not all(spans) or [index for span in spans for index in span] != list(range(self.layers)):
            raise BadKeyError(
                "looping",
                f"prelude {list(looping.prelude)}, loop {list(looping.loop)} and coda {list(looping.coda)} must "
                f"partition the layers 0 to {self.layers - 1}, in that order",
            )
        if not looping.loop_range[0] <= looping.loop_default <= looping.loop_range[1]:
            raise BadKeyError("looping.loop_range", f"must rise, and hold loop_default ({looping.loop_default})")
        if len(set(moe.layers) & set(range(self.layers))) < len(moe.layers):
            raise BadKeyError("moe.layers", f"must be distinct layers from 0 to {self.layers - 1}")
        if moe.num_experts_per_tok > moe.n_routed_experts:
            raise BadKeyError("moe.num_experts_per_tok", f"exceeds n_routed_experts ({moe.n_routed_experts})")
        if self.head_dim % 2:
            raise BadKeyError("head_dim", f"rotary positions need an even head size, found {self.head_dim}")
        return self

    @property
    def mixers(self) -> list[str]:
        return [self.layer_pattern[index % len(self.layer_pattern)] for index in range(self.layers)]

    @property
    def embedding_std(self) -> float:
        return self.initializer_range

    @property
    def depth(self) -> int:
        first, last = self.looping.loop
        return self.layers + (min(3, self.looping.loop_range[1]) - 1) * (last - first + 1)

    @property
    def has_own_head(self) -> bool:
        return not self.tie_word_embeddings

    def warmup(self, steps: int, rows: int) -> int:
        return max(1, min(WARMUP_ROWS // rows, steps // 10))

    def _layer_parameters(self, index: int, routed: int) -> int:
        """The parameters of one layer, counting only `routed` of its routed experts."""
        d = self.width
        heads = self.heads
        p = self.head_dim
        titans = self.titans
        inner = heads * p
        keys, values = self.xlstm.memory_size_per_head
        delta = 5 * d * inner + 12 * inner + 2 * heads * (d + 1) + p
        memory = titans.persistent_memory_slots * d + titans.memory_depth * inner * p + 3 * heads * (inner + 1) + p
        mixer = {
            "GD": delta,
            "SK": delta + d * d + 2 * d,
            "XM": d * heads * (2 * keys + 3 * values) + 2 * heads * (d + 1) + values,
            "TM": 6 * d * inner + 3 * inner * inner + memory,
        }[self.mixers[index]]
        if index not in self.moe.layers:
            return mixer + 2 * d + 3 * d * self.intermediate_size
        experts = 3 * d * self.moe.moe_intermediate_size * (routed + self.moe.n_shared_experts)
        return mixer + 2 * d + experts + d * self.moe.n_routed_experts

    def parameters(self, vocab_size: int) -> int:
        layers = sum(self._layer_parameters(index, self.moe.n_routed_experts) for index in range(self.layers))
        return layers + self.width * (2 * self.width + 5 + vocab_size * (1 if self.tie_word_embeddings else 2))

    def flops_per_token(self, vocab_size: int, seq_len: int) -> float:
        """Counted at the mean number of loops in training, and with only the active experts."""
        first, last = self.looping.loop
        loops = sum(self.looping.loop_range) / 2
        mixing = self.heads * self.head_dim * (3 * min(seq_len, self.gated_deltanet.chunk_size) + 3 * self.head_dim)
        active = sum(
            (self._layer_parameters(index, self.moe.num_experts_per_tok) + mixing)
            * (loops if first <= index <= last else 1)
            for index in range(self.layers)
        )
        return 6.0 * (active + self.width * (2 * self.width + vocab_size))
