"""Opens the folder of a Hub model for native decoding without importing `transformers`, which takes seconds."""

from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn

from pipeline.config.model import ModelSettings
from pipeline.errors import UnavailableError
from pipeline.models.attention import RotaryEmbedding
from pipeline.models.base import PLAIN, ForwardOptions, LanguageModel, Losses, Role
from pipeline.models.hub.native import ARCHITECTURES, HubWalker, check_config
from pipeline.models.native.decoding import build_forward
from pipeline.models.native.network import Network
from pipeline.models.native.weights import Matmul
from pipeline.store.atomic import read_json


def _modules(tensors: dict[str, Tensor], config: Any) -> Any:
    """Modules without code, with the names and the attributes that those of `transformers` have."""
    root = nn.Module()
    for name, tensor in tensors.items():
        *path, kind = name.split(".")
        module: Any = root
        for part in path:
            if not hasattr(module, part):
                is_linear = part.endswith("_proj")
                module.add_module(part, nn.Linear(1, 1, bias=False, device="meta") if is_linear else nn.Module())
            module = getattr(module, part)
            module.variance_epsilon = config.rms_norm_eps
            module.head_dim = config.head_dim
        module.register_parameter(kind, nn.Parameter(tensor.float() if tensor.ndim == 1 else tensor, False))
    return root


class MappedModel(LanguageModel):
    """Its weights are the file's own pages, in their stored precision. All but native decoding loads the real model."""

    def __init__(self, settings: ModelSettings, folder: Path) -> None:
        """Raises `UnavailableError` unless the model is one that the native kernels know, without RoPE scaling."""
        super().__init__()
        saved = read_json(folder / "config.json")
        if (
            saved.get("model_type") not in ARCHITECTURES
            or saved.get("rope_parameters", {}).get("rope_type") != "default"
        ):
            raise UnavailableError("only `transformers` knows this model")
        head_dim = saved.get("head_dim") or saved["hidden_size"] // saved["num_attention_heads"]
        self._config = SimpleNamespace(**saved | {"head_dim": head_dim})
        check_config(self._config)
        self.settings = settings
        self._saved_config = saved
        self.weights = _modules(load_file(folder / "model.safetensors"), self._config)
        build_forward(self, Matmul())  # If it cannot decode natively, the real model is the one to load.

    def native_network(self) -> Network:
        config = self._config
        decoder = self.weights.model

        def cos_sin(length: int) -> Tensor:
            return RotaryEmbedding(config.head_dim, config.rope_parameters["rope_theta"], length).cos_sin_TP2

        layers = [getattr(decoder.layers, str(index)) for index in range(config.num_hidden_layers)]
        head = decoder.embed_tokens if config.tie_word_embeddings else self.weights.lm_head
        return HubWalker().decoder(decoder, layers, head, cos_sin, trial_length=0)

    @cached_property
    def _real(self) -> Any:
        """It is built from the same tensors, since the folder may have been replaced by now."""
        from pipeline.models.hub.network import HubModel
        from pipeline.models.hub.pretrained import from_tensors

        return HubModel(
            self.settings, from_tensors(self._saved_config, self.weights.state_dict()), plain_head=True
        ).eval()

    def forward(
        self, tokens_BT: Tensor, documents_BT: Tensor | None, targets_BT: Tensor, options: ForwardOptions = PLAIN
    ) -> Losses:
        return self._real(tokens_BT, documents_BT, targets_BT, options)

    def logits(self, tokens_BT: Tensor, documents_BT: Tensor | None = None, cache: Any = None) -> Tensor:
        return self._real.logits(tokens_BT, documents_BT, cache)

    def new_cache(self) -> Any:
        return self._real.new_cache()

    def roles(self) -> dict[str, Role]:
        return {}
