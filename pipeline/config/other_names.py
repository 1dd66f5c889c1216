"""Translates the config keys of other projects, such as TRL and axolotl, for the message about an unknown key."""

from pipeline.config.training_stages import STAGES

KEYED = False

# From our key, with a remark where its meaning differs, to the other projects' names for it.
IN_A_TRAINING_STAGE = {
    "lr": ("learning_rate", "max_lr", "peak_lr"),
    "steps, which counts updates and not micro-batches": ("max_steps", "max_iters", "num_steps"),
    "epochs": ("num_train_epochs", "num_epochs", "max_epochs"),
    "batch_size": ("per_device_train_batch_size", "micro_batch_size", "train_batch_size", "micro_B"),
    "grad_accum": ("gradient_accumulation_steps", "accum"),
    "seq_len": ("max_length", "max_seq_length", "sequence_len", "cutoff_len", "block_size", "T"),
    "warmup, in steps": ("warmup_steps", "warmup_ratio", "warmup_iters"),
    "schedule": ("lr_scheduler_type", "lr_scheduler"),
    "decay_fraction": ("decay_frac",),
    "optimizer": ("optim",),
    "betas": ("adam_beta1", "adam_beta2"),
    "grad_clip": ("max_grad_norm",),
    "grad_checkpoint": ("gradient_checkpointing",),
    "precision": ("bf16", "fp16", "mixed_precision"),
    "compile": ("torch_compile",),
    "eval_every": ("eval_steps", "eval_strategy", "evals_per_epoch", "eval_interval"),
    "log_every": ("logging_steps", "log_interval"),
    "checkpoint_every, or snapshots for model folders": ("save_steps", "save_every", "saves_per_epoch"),
    "snapshots": ("ckpts",),
    "tensorboard": ("report_to", "use_tensorboard"),
    "continue_from. A stopped run resumes by itself": ("resume_from_checkpoint",),
    "init": ("base_model", "model_name_or_path", "model_name"),
    "lora": ("adapter", "use_peft", "peft_config"),
    "lora.rank": ("r", "lora_r", "lora_rank"),
    "lora.alpha": ("lora_alpha",),
    "lora.dropout": ("lora_dropout",),
    "lora.targets": ("target_modules", "lora_target_modules", "lora_target_linear"),
}
ELSEWHERE = {
    "dpo.beta, or rl.kl": ("beta", "rl_beta", "dpo_beta"),
    "rl.group_size": ("num_generations",),
    "rl.max_tokens": ("max_completion_length",),
    "rl.reward": ("reward_funcs", "reward_weights"),
    "rl.scale_advantages": ("scale_rewards",),
    "pretrain.mezo.direction": ("mezo_direction",),
    "model.size": ("scale",),
    "model.layers": ("n_layer", "n_layers", "num_hidden_layers"),
    "model.width": ("n_embd", "d_model", "hidden_size"),
    "model.heads": ("n_head", "n_heads", "num_heads", "num_attention_heads"),
    "data.chats, or data.text for pretraining": ("datasets", "dataset", "train_dataset"),
    "data.chat_validation, or data.validation for pretraining": ("test_datasets", "eval_dataset"),
    "data.chat_validation_fraction": ("val_set_size",),
    "data.text.max_tokens (samples times seq_len) or data.text.max_documents": ("max_samples",),
    "data.text.hub": ("dataset_name",),
    "data.text.config": ("dataset_config",),
    "data.text.split": ("dataset_split",),
    "data.text.text_column": ("text_column", "dataset_text_field"),
    "data.text.category_filter": ("category_filter",),
    "data.include_reasoning": ("include_reasoning",),
    "Snakemake's --directory": ("output_dir",),
    "built in: chats are packed": ("packing", "sample_packing"),
    "built in: only answers are trained": ("assistant_only_loss", "completion_only_loss", "train_on_inputs"),
    "built in: the best model is kept": ("load_best_model_at_end",),
}


def replacement(key: object, section: str) -> str | None:
    """A sentence that names our key for `key`, which was found in `section` and may be written as a --flag."""
    stage = section if section in STAGES else "sft"
    in_stage = {f"{stage}.{ours}": names for ours, names in IN_A_TRAINING_STAGE.items()}
    name = str(key).lstrip("-").replace("-", "_")
    found = next((ours for ours, names in (in_stage | ELSEWHERE).items() if name in names), None)
    return found and f"In snakelm that is {found}."
