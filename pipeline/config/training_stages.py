"""The training stages, in the order in which they run. Each starts from the model of the last one that has data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TrainingStage:
    name: str
    """That of its section in the config, its module in `pipeline/stages/`, its rule and its folder under `results/`."""
    data_key: str
    """The key under `data:` that names what it trains on."""
    token_key: str | None
    """The key that names the same as tokens."""
    lora_lr: float
    """Its default learning rate with LoRA."""
    scores: tuple[str, ...]
    """The keys in `eval/metrics.json` that tell how well it went."""


TRAINING_STAGES = {
    stage.name: stage
    for stage in (
        TrainingStage("pretrain", "text", "tokens", lora_lr=2e-4, scores=("bits_per_byte",)),
        TrainingStage("sft", "chats", "chat_tokens", lora_lr=2e-4, scores=("exact_match", "token_f1")),
        TrainingStage("dpo", "preferences", None, lora_lr=2e-5, scores=("preference_accuracy",)),
        TrainingStage("rl", "problems", None, lora_lr=1e-4, scores=("reward",)),
    )
}
STAGES = tuple(TRAINING_STAGES)
