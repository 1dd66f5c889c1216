"""The ternary SwiGLU, and the mixture of experts with auxiliary-loss-free load balancing (DeepSeek-V3)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.models.chimera.mixer import bit_linear, normal, without_autocast
from pipeline.models.chimera.settings import ChimeraSettings
from pipeline.models.norms import RMSNorm

BIAS_STEP = 1e-3


class TernarySwiGLU(nn.Module):
    def __init__(self, settings: ChimeraSettings, hidden: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = (bit_linear(settings, settings.width, hidden) for _ in "gu")
        self.down_proj = bit_linear(settings, hidden, settings.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Experts(nn.Module):
    """Each token takes the shared experts, and the top-k routed ones by sigmoid score plus bias.

    The bias only selects experts. Their outputs are weighted by the scores alone, normalised to a sum of 1.
    """

    bias: Tensor
    load: Tensor
    """Tokens per expert since the last update."""

    def __init__(self, settings: ChimeraSettings) -> None:
        super().__init__()
        moe = settings.moe
        hidden = settings.moe.moe_intermediate_size
        self.top_k = moe.num_experts_per_tok
        self.norm = RMSNorm(settings.width, settings.rms_norm_eps)
        self.router = normal(moe.n_routed_experts, settings.width, std=settings.width**-0.5)
        self.routed = nn.ModuleList(TernarySwiGLU(settings, hidden) for _ in range(moe.n_routed_experts))
        self.shared = TernarySwiGLU(settings, moe.n_shared_experts * hidden) if moe.n_shared_experts else None
        self.register_buffer("bias", torch.zeros(moe.n_routed_experts))
        self.register_buffer("load", torch.zeros(moe.n_routed_experts, dtype=torch.long), persistent=False)

    def forward(self, x_BTD: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the output and each token's experts. The caller counts those, as recomputation runs this twice."""
        x_ND = self.norm(x_BTD).flatten(0, 1)
        with without_autocast(x_ND):
            scores = torch.sigmoid(F.linear(x_ND, self.router))
        chosen_NK = (scores.detach() + self.bias).topk(self.top_k).indices
        weights = F.normalize(scores.gather(1, chosen_NK), p=1, dim=1).flatten()
        order = chosen_NK.flatten().argsort(stable=True)
        tokens = order // self.top_k
        sizes = chosen_NK.flatten().bincount(minlength=len(self.routed)).tolist()
        groups = zip(self.routed, x_ND.index_select(0, tokens).split(sizes), strict=True)
        # In training an idle expert still runs, so that every process has a gradient for it.
        outputs = torch.cat([expert(group) for expert, group in groups if len(group) or torch.is_grad_enabled()])
        y_ND = torch.zeros_like(x_ND).index_add(0, tokens, outputs * weights[order, None])
        y_ND = y_ND if self.shared is None else y_ND + self.shared(x_ND)
        return x_BTD + y_ND.view_as(x_BTD), chosen_NK.unflatten(0, x_BTD.shape[:2])

    def count(self, chosen_BTK: Tensor, real_BT: Tensor) -> None:
        """Adds the tokens that are not padding to their experts' load."""
        is_chosen_BTKN = chosen_BTK[..., None] == torch.arange(len(self.load), device=self.load.device)
        self.load += (is_chosen_BTKN & real_BT[..., None, None]).sum((0, 1, 2))

    def balance(self) -> Tensor:
        """Raises the bias of underloaded experts and lowers that of the others. Returns the max load over the mean."""
        load = self.load.to(self.bias.dtype)
        self.bias += BIAS_STEP * torch.sign(load.mean() - load)
        self.load.zero_()
        return load.max() / load.mean().clamp(min=1e-9)
