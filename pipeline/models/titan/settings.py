"""Settings of TorchTitan's Qwen3 flavours. Planning cannot import TorchTitan, so a test checks `FLAVORS` against it."""

from typing import Any, Literal

from pydantic import PositiveInt

from pipeline.config.base import BadKeyError, suggestion
from pipeline.config.model import ModelSettings
from pipeline.models.dense.settings import DenseSettings

KEYS = ("layers", "width", "heads", "kv_heads", "intermediate_size", "tie_embeddings")
FLAVORS: dict[str, tuple[int, int, int, int, int, bool]] = {
    "debugmodel": (8, 256, 16, 8, 3072, True),
    "0.6B": (28, 1024, 16, 8, 3072, True),
    "1.7B": (28, 2048, 16, 8, 6144, True),
    "4B": (36, 2560, 32, 8, 9728, True),
    "8B": (36, 4096, 32, 8, 12288, False),
    "14B": (40, 5120, 40, 8, 17408, False),
    "32B": (64, 5120, 64, 8, 25600, False),
}


class TitanSettings(ModelSettings):
    """TorchTitan's dense Qwen3 models, saved as stock Qwen3. They need the extra `jax`, on either back end."""

    module = "pipeline.models.titan.network"
    backends = DenseSettings.backends
    exports = DenseSettings.exports
    linear_layers = DenseSettings.linear_layers
    can_shard = stock = True
    extra = "jax"
    needs_linux = "TorchTitan imports Triton, which has no build for other systems. arch: qwen3 is the same model."
    default_shape = {"flavor": "debugmodel"}
    presets = {"micro": {"flavor": "debugmodel", "layers": 1}}

    arch: Literal["torchtitan"] = "torchtitan"
    flavor: str
    """debugmodel, 0.6B, 1.7B, 4B, 8B, 14B or 32B. It fixes the shape; a lower `layers` keeps the first ones."""
    heads: PositiveInt
    kv_heads: PositiveInt
    head_dim: PositiveInt
    intermediate_size: PositiveInt
    tie_embeddings: bool

    @classmethod
    def derive(cls, values: dict[str, Any]) -> dict[str, Any]:
        flavor = str(values["flavor"])
        if flavor not in FLAVORS:
            raise BadKeyError("flavor", f"'{flavor}' is no dense flavour. {suggestion(flavor, FLAVORS)}")
        shape = dict(zip(KEYS, FLAVORS[flavor], strict=True)) | {"head_dim": 128}
        for key, fixed in shape.items():
            given = values.get(key, fixed)
            if given != fixed and not (key == "layers" and given in range(fixed)):
                raise BadKeyError(key, f"the flavour {flavor} has {fixed}. For a shape of your own, use arch: qwen3.")
        return shape | values

    @classmethod
    def ladder(cls, seq_len: int) -> list[dict[str, Any]]:
        return [{"flavor": flavor} for flavor in FLAVORS]

    @property
    def embedding_std(self) -> float:
        return 0.02

    @property
    def has_own_head(self) -> bool:
        return not self.tie_embeddings

    def portable(self) -> DenseSettings:
        return DenseSettings(**self.dump(without={"arch", "size", "flavor"}), rope_base=1_000_000)

    def parameters(self, vocab_size: int) -> int:
        return self.portable().parameters(vocab_size)

    def flops_per_token(self, vocab_size: int, seq_len: int) -> float:
        return self.portable().flops_per_token(vocab_size, seq_len)
