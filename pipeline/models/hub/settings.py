"""What is known of a model that came from the Hub or a `transformers` folder. `init` brings one; `arch` cannot."""

from typing import Literal

from pydantic import PositiveInt

from pipeline.config.model import ModelSettings


class HubSettings(ModelSettings):
    module = "pipeline.models.hub.network"
    tokenizers = ("foreign",)
    exports = ("gguf",)
    can_shard = stock = True
    presets = {}
    # Planning comes before the download, so a dry run takes these for the model's size.
    default_shape = {"layers": 28, "width": 1024, "max_seq_len": 2**20}
    sections = {
        "pretrain": {"optimizer": "adamw", "lr": 2e-5},
        "sft": {"optimizer": "adamw", "lr": 2e-5},
        "dpo": {"optimizer": "adamw", "lr": 2e-6},
        "rl": {"optimizer": "adamw", "lr": 2e-6},
    }

    arch: Literal["hub"] = "hub"
    weights: PositiveInt = 600_000_000
    plain_head: bool = True
    """Its logits are the last hidden states times one matrix."""
    capped_head: bool = False
    """They are that product under a soft cap."""
    keeps_apart: bool = True
    """It gave the same logits for two sequences alone and packed, and the second didn't depend on the first."""
    ignores_padding: bool = False
    """The same held for a prompt with padding before it, so that prompts can be decoded together."""
    new_markers: tuple[int, ...] = ()
    """The ids of the chat's markers that it came without having learnt. LoRA trains their rows."""
    awaits_chats: bool = False
    """The run that took it in had none, so its markers are still as they came."""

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
