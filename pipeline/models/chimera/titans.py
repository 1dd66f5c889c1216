"""TM: Titans with memory as context (MAC; Behrouz et al., 2024).

Each segment of tokens retrieves from the neural memory, attends over [persistent slots | retrieved | tokens], writes
the result to the memory, and is gated by what the updated memory returns.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.models.attention import RotaryEmbedding, apply_rope
from pipeline.models.chimera.bitlinear import BitLinear
from pipeline.models.chimera.memory import Memory, recall
from pipeline.models.chimera.mixer import Mixer, State, bit_linear, join_heads, normal, split_heads, without_autocast
from pipeline.models.chimera.settings import MINI_CHUNK, ChimeraSettings
from pipeline.models.norms import RMSNorm

ROPE_BASE = 10_000.0
LARGEST_STEP = 0.5 / MINI_CHUNK


class Titans(Mixer):
    def __init__(self, settings: ChimeraSettings) -> None:
        super().__init__(settings)
        width = settings.width
        heads = settings.heads
        size = settings.head_dim
        titans = settings.titans
        inner = heads * size
        std = settings.initializer_range
        self.window = titans.local_window_size
        self.recall_q, self.q_proj, self.k_proj, self.v_proj = (bit_linear(settings, width, inner) for _ in "rqkv")
        self.recall_o, self.o_proj = (bit_linear(settings, inner, width) for _ in "ro")
        self.write_q, self.write_k, self.write_v = (bit_linear(settings, inner, inner) for _ in "qkv")
        self.slots = normal(1, titans.persistent_memory_slots, width, std=std)
        self.start = nn.ParameterList(normal(inner, size, std=size**-0.5) for _ in range(titans.memory_depth))
        # The gates α, η and θ of each head.
        self.gate_weight = normal(3 * heads, inner, std=std)
        self.gate_bias = nn.Parameter(torch.tensor([-4.0, 0.0, 0.0]).repeat_interleave(heads))
        self.norm = RMSNorm(size, settings.rms_norm_eps)
        self.rotary = RotaryEmbedding(size, ROPE_BASE, self.window)

    def _start(self) -> list[Tensor]:
        return [weight.unflatten(0, (self.heads, -1)) for weight in self.start]

    def _segment(self, x_BTD: Tensor, state: State, ternary: Mapping[str, Tensor], *, recurrent: bool) -> Tensor:
        """Processes tokens that all lie in one segment."""

        def project(name: str, x: Tensor) -> Tensor:
            return split_heads(getattr(self, name)(x, ternary[name]), self.heads)

        def rotated(x_BHTE: Tensor) -> Tensor:
            return apply_rope(x_BHTE.transpose(1, 2), self.rotary(offset, length)).transpose(1, 2)

        memory = state["memory"]
        start = self._start()
        length = x_BTD.shape[1]
        offset = memory.position % self.window
        if offset == 0:
            state["recalling"] = memory.weights(start)
            state["keys"], state["values"] = (
                project(name, self.slots).expand(len(x_BTD), -1, -1, -1) for name in ("k_proj", "v_proj")
            )
        recalled = recall(state["recalling"], F.normalize(project("recall_q", x_BTD), dim=-1))
        h_BTD = self.recall_o(join_heads(recalled), ternary["recall_o"])

        # h_j comes from x_j, so both are hidden from the tokens before j.
        causal = torch.ones(length, length, dtype=torch.bool, device=x_BTD.device).tril()
        mask = torch.cat([causal.new_ones(length, state["keys"].shape[2]), causal, causal], dim=1)
        state["keys"] = torch.cat([state["keys"], *(rotated(project("k_proj", x)) for x in (h_BTD, x_BTD))], dim=2)
        state["values"] = torch.cat([state["values"], *(project("v_proj", x) for x in (h_BTD, x_BTD))], dim=2)
        queries = rotated(project("q_proj", x_BTD))
        y_BTD = join_heads(F.scaled_dot_product_attention(queries, state["keys"], state["values"], mask))

        q, k, v = (F.normalize(project(f"write_{name}", y_BTD), dim=-1) for name in "qkv")
        alpha, eta, theta = F.linear(y_BTD, self.gate_weight, self.gate_bias).mT.chunk(3, dim=1)
        step_size = torch.sigmoid(theta) * torch.sigmoid(-eta) * LARGEST_STEP
        write = memory.write_steps if recurrent else memory.write_chunks
        read = write(start, q, k, v, F.logsigmoid(-alpha), F.logsigmoid(eta), step_size)
        return y_BTD * torch.sigmoid(join_heads(self.norm(read)))

    def forward(self, x_BTD: Tensor, state: State, *, recurrent: bool) -> Tensor:
        if not state:
            state["memory"] = Memory.empty(self._start(), len(x_BTD))
        ternary = {name: layer.ternary() for name, layer in self.named_children() if isinstance(layer, BitLinear)}
        cuts = range(self.window - state["memory"].position % self.window, x_BTD.shape[1], self.window)
        with without_autocast(x_BTD):
            parts = [self._segment(x, state, ternary, recurrent=recurrent) for x in x_BTD.tensor_split(list(cuts), 1)]
        return self.o_proj(torch.cat(parts, dim=1), ternary["o_proj"])
