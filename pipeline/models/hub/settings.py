"""The settings of a model from the Hub or a `transformers` folder. Only `init` selects one; `arch` cannot."""

from typing import Literal

from pydantic import PositiveInt

from pipeline.config.model import ModelSettings
from pipeline.config.training_stages import TRAINING_STAGES


class HubSettings(ModelSettings):
    module = "pipeline.models.hub.network"
    mapped_model = "pipeline.models.hub.mapped:MappedModel"
    tokenizers = ("foreign",)
    exports = ("gguf",)
    can_shard = stock = native_step = is_imported = True
    presets = {}
    # Planning comes before the download, so a dry run takes these for the model's size.
    default_shape = {"layers": 28, "width": 1024, "max_seq_len": 2**20}
    sections = {name: {"optimizer": "adamw", "lr": stage.hub_lr} for name, stage in TRAINING_STAGES.items()}

    arch: Literal["hub"] = "hub"
    weights: PositiveInt = 600_000_000
    """The number of parameters."""
    plain_head: bool = True
    """Whether the logits are the last hidden states times one matrix."""
    capped_head: bool = False
    """Whether the logits are that product under a soft cap."""
    keeps_apart: bool = True
    """Whether sequences can be packed: two gave the same logits alone and packed, and didn't affect each other."""
    ignores_padding: bool = False
    """Whether left padding leaves a prompt's logits unchanged, so that prompts can be decoded in a batch."""
    new_markers: tuple[int, ...] = ()
    """The ids of the chat's special tokens that the imported model had not learnt. LoRA trains their embeddings."""
    awaits_chats: bool = False
    """Whether it was imported by a run without chats, so that its special tokens are yet to be initialised."""

    @property
    def packs(self) -> bool:
        return self.keeps_apart

    @property
    def embedding_std(self) -> float:
        return 0.02

    def parameters(self, vocab_size: int) -> int:
        return self.weights

    def flops_per_token(self, vocab_size: int, seq_len: int) -> float:
        return 6.0 * self.weights + 12.0 * self.layers * self.width * seq_len
