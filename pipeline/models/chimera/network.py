"""Chimera's network: embedding, prelude layers, looped layers, coda layers and head."""

from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.devices.transfer import to_device
from pipeline.models.abilities import Figures
from pipeline.models.attention import check_length
from pipeline.models.base import IGNORE, PLAIN, ForwardOptions, LanguageModel, Losses, Role, tied_std
from pipeline.models.chimera import native, valve
from pipeline.models.chimera.bitlinear import BitLinear, cached_ternary_weights, latent, pack, ternarize, unpack
from pipeline.models.chimera.deltanet import GatedDeltaNet
from pipeline.models.chimera.experts import Experts, TernarySwiGLU
from pipeline.models.chimera.loop import Loop
from pipeline.models.chimera.mixer import Mixer, State, normal
from pipeline.models.chimera.mlstm import MatrixLstm
from pipeline.models.chimera.settings import ChimeraSettings
from pipeline.models.chimera.span_knot import SpanKnot
from pipeline.models.chimera.titans import Titans
from pipeline.models.native.network import Network
from pipeline.models.norms import RMSNorm
from pipeline.tokenization.base import Tokenizer

MIXERS: dict[str, type[Mixer]] = {"GD": GatedDeltaNet, "XM": MatrixLstm, "TM": Titans, "SK": SpanKnot}


@dataclass
class ChimeraCache:
    loops: int
    length: int = 0
    states: dict[tuple[int, int], State] = field(default_factory=dict)
    """Each mixer's state, by the index of its layer and the iteration of the loop."""


class ChimeraBlock(nn.Module):
    """A sequence mixer and, in a layer without experts, a dense FFN.

    Experts run outside the block, because their batch sizes change at every step and would force recompilation.
    """

    def __init__(self, settings: ChimeraSettings, index: int) -> None:
        super().__init__()
        self.mixer_norm = RMSNorm(settings.width, settings.rms_norm_eps)
        self.mixer = MIXERS[settings.mixers[index]](settings)
        self.ffn = None
        if index not in settings.moe.layers:
            norm = RMSNorm(settings.width, settings.rms_norm_eps)
            self.ffn = nn.Sequential(norm, TernarySwiGLU(settings, settings.intermediate_size))

    def forward(self, x_BTD: Tensor, state: State | None) -> Tensor:
        recurrent = state is not None and x_BTD.shape[1] == 1
        x_BTD = x_BTD + self.mixer(self.mixer_norm(x_BTD), {} if state is None else state, recurrent=recurrent)
        return x_BTD if self.ffn is None else x_BTD + self.ffn(x_BTD)


class Chimera(LanguageModel):
    settings: ChimeraSettings
    by_loops: Tensor
    """For each number of loops, the summed loss and the count of targets since the last update."""

    def __init__(self, settings: ChimeraSettings, vocab_size: int) -> None:
        super().__init__()
        self.settings = settings
        self.loops = settings.looping.loop_default
        self._measures_load = False
        self._rounded: dict[nn.Module, Tensor] = {}
        tied = settings.tie_word_embeddings
        std = tied_std(settings.initializer_range, settings.width) if tied else settings.initializer_range
        self.embedding = normal(vocab_size, settings.width, std=std)
        self.head = None if tied else normal(vocab_size, settings.width, std=std)
        self.blocks = nn.ModuleList(ChimeraBlock(settings, index) for index in range(settings.layers))
        self.experts = nn.ModuleDict({str(index): Experts(settings) for index in settings.moe.layers})
        self.loop = Loop(settings)
        self.norm = RMSNorm(settings.width, settings.rms_norm_eps)
        self.register_buffer("by_loops", torch.zeros(settings.looping.loop_range[1] + 1, 2), persistent=False)

    @property
    def head_VD(self) -> Tensor:
        return self.embedding if self.head is None else self.head

    def _experts(self) -> dict[str, Experts]:
        return {index: layer for index, layer in self.experts.items() if isinstance(layer, Experts)}

    def _ternary(self) -> dict[str, Tensor]:
        return {f"{name}.weight": layer.weight for name, layer in self.named_modules() if isinstance(layer, BitLinear)}

    def _hidden(
        self,
        tokens_BT: Tensor,
        loops: int,
        cache: ChimeraCache | None,
        options: ForwardOptions = PLAIN,
        counted_BT: Tensor | None = None,
    ) -> Tensor:
        looping = self.settings.looping
        experts = self._experts()
        check_length(tokens_BT.shape[1] + (cache.length if cache else 0), self.settings.max_seq_len)
        if cache:
            cache.length += tokens_BT.shape[1]

        def layers(x_BTD: Tensor, iteration: int = 0, span: tuple[int, int] = looping.loop) -> Tensor:
            for index in range(span[0], span[1] + 1):
                state = cache.states.setdefault((index, iteration), {}) if cache else None
                x_BTD = options.run_block(self.blocks[index], x_BTD, state)
                if mixture := experts.get(str(index)):
                    x_BTD, chosen_BTK = options.run_block(mixture, x_BTD)
                    if counted_BT is not None:
                        mixture.count(chosen_BTK, counted_BT)
            return x_BTD

        x_BTD = layers(F.embedding(tokens_BT, self.embedding), span=looping.prelude)
        return self.norm(layers(self.loop(x_BTD, loops, layers), span=looping.coda))

    def forward(
        self, tokens_BT: Tensor, documents_BT: Tensor | None, targets_BT: Tensor, options: ForwardOptions = PLAIN
    ) -> Losses:
        loops = self.loops_for(options.seed)
        counted_BT = None
        if options.tally or self._measures_load:  # What follows a row's last target is padding.
            counted_BT = to_device((targets_BT != IGNORE).flip(1).cumsum(1).flip(1) > 0, self.device)
        losses = options.head_loss(self._hidden(tokens_BT, loops, None, options, counted_BT), self.head_VD, targets_BT)
        if counted_BT is not None:
            self.tally_loss(loops, losses.nll_BT.detach().sum(), int((targets_BT != IGNORE).sum()))
        return losses

    def logits(self, tokens_BT: Tensor, documents_BT: Tensor | None = None, cache: Any = None) -> Tensor:
        return F.linear(self._hidden(tokens_BT, cache.loops if cache else self.loops, cache), self.head_VD).float()

    def new_cache(self) -> ChimeraCache:
        self._rounded = {}  # The weights may have changed since the last prompt.
        return ChimeraCache(self.loops)

    def states(self, tokens_BT: Tensor, cache: Any) -> Tensor:
        with cached_ternary_weights(self._rounded):
            return super().states(tokens_BT, cache)

    def native_network(self) -> Network:
        return native.network(self)

    def loops_for(self, seed: int | None) -> int:
        min_loops, max_loops = self.settings.looping.loop_range
        return self.loops if seed is None else min_loops + seed % (max_loops - min_loops + 1)

    def loops_for_prompt(self, next_logits: Callable[[int], Tensor]) -> int:
        """The entropy valve chooses."""
        if not self.settings.entropy_valve.enabled:
            return self.loops
        bits = valve.entropy_bits(next_logits(self.settings.looping.loop_range[0]))
        return valve.loops_for(float(bits), self.settings)

    def with_loops(self, loops: int) -> Self:
        other = copy(self)
        other.loops = loops
        return other

    def tally_loss(self, loops: int, total: Tensor, count: int) -> None:
        self.by_loops[loops, 0] += total
        self.by_loops[loops, 1] += count

    def calibrated(self, weights: Mapping[str, Tensor], rows: Iterable[tuple[Tensor, Tensor]]) -> ChimeraSettings:
        """With `cutoffs: terciles`, sets the entropy valve's cut-offs from the validation rows."""
        settings = self.settings
        if settings.entropy_valve.cutoffs != "terciles":
            return settings
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            model = Chimera(settings, len(self.embedding))
            model.load_state_dict(weights)
            model.loops = settings.looping.loop_range[0]
            bits = [valve.entropy_bits(model.logits(tokens))[targets != IGNORE] for tokens, targets in rows]
        cutoffs = settings.entropy_valve.model_copy(update={"cutoffs": valve.terciles(torch.cat(bits))})
        return settings.model_copy(update={"entropy_valve": cutoffs})

    def roles(self) -> dict[str, Role]:
        memories = (name for name, _ in self.named_parameters() if ".mixer.start." in name)
        special = dict.fromkeys([*self._ternary(), *memories, "loop.exit"], Role.HIDDEN)
        special |= {"embedding": Role.HEAD if self.head is None else Role.EMBEDDING, "head": Role.HEAD}
        return {name: special.get(name, Role.GAIN) for name, _ in self.named_parameters()}

    def query_heads(self) -> dict[str, int]:
        return {name: self.settings.heads for name in self._ternary() if name.endswith("q_proj.weight")}

    def nonzero_codes(self) -> dict[str, Tensor]:
        return {name: ternarize(weight)[0] != 0 for name, weight in self._ternary().items()}

    def parameter_counts(self) -> dict[str, int]:
        return super().parameter_counts() | {"ternary_parameters": sum(map(torch.numel, self._ternary().values()))}

    def tallies(self) -> list[Tensor]:
        return [self.by_loops, *(layer.load for layer in self._experts().values())]

    def after_update(self) -> dict[str, Tensor]:
        metrics = {f"loss_loops_{n}": nll / count for n, (nll, count) in enumerate(self.by_loops) if count}
        self.by_loops.zero_()
        ratios = [layer.balance() for layer in self._experts().values()]
        return metrics | ({"expert_load_max_over_mean": torch.stack(ratios).max()} if ratios else {})

    def diagnose(self, loss: Callable[[], float]) -> Figures:
        default_loops = self.loops
        min_loops, max_loops = self.settings.looping.loop_range
        losses: dict[str, float] = {}
        try:
            for self.loops in range(min_loops, max_loops + 1):
                self._measures_load = self.loops == default_loops
                losses[f"{self.loops} loop{'s' * (self.loops > 1)}"] = loss()
            loads = {
                f"layer {index}": {f"expert {n}": share for n, share in enumerate((moe.load / moe.load.sum()).tolist())}
                for index, moe in self._experts().items()
            }
        finally:
            self.loops = default_loops
            self._measures_load = False
            for tally in self.tallies():
                tally.zero_()
        return {"Held-out loss at each loop depth": {"nats per token": losses}, "Expert load, as shares": loads}

    def packed_weights(self) -> dict[str, Tensor]:
        tensors = dict(self.state_dict())
        for name in self._ternary():
            codes, scale = ternarize(tensors.pop(name))
            parts = {"codes": pack(codes), "scale": scale[:, 0], "in_features": torch.tensor(codes.shape[1])}
            tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
        return tensors

    def import_weights(self, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
        tensors = dict(saved)
        for name in (name for name in self._ternary() if f"{name}.codes" in saved):
            codes = unpack(tensors.pop(f"{name}.codes"), int(tensors.pop(f"{name}.in_features")))
            tensors[name] = latent(codes, tensors.pop(f"{name}.scale")[:, None])
        return tensors


def build(settings: ChimeraSettings, tokenizer: Tokenizer) -> Chimera:
    return Chimera(settings, tokenizer.vocab_size)
