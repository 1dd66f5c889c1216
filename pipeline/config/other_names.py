"""The keys that stand here for the flags of other projects. docs/coming-from.md lists them by project."""

KEYED = False

REPLACEMENTS = {
    "scale": "model.size",
    "max_steps": "pretrain.steps, which counts updates and not micro-batches",
    "max_samples": "data.text.max_tokens (samples times seq_len) or data.text.max_documents",
    "dataset_name": "data.text.hub",
    "dataset_config": "data.text.config",
    "dataset_split": "data.text.split",
    "text_column": "data.text.text_column",
    "category_filter": "data.text.category_filter",
    "include_reasoning": "data.include_reasoning",
    "save_every": "pretrain.checkpoint_every, or pretrain.snapshots for model folders",
    "mezo_direction": "pretrain.mezo.direction",
    "bf16": "pretrain.precision",
    "output_dir": "Snakemake's --directory",
    "T": "sft.seq_len",
    "micro_B": "sft.batch_size",
    "accum": "sft.grad_accum",
    "decay_frac": "sft.decay_fraction",
    "ckpts": "sft.snapshots",
    **dict.fromkeys(("n_layer", "n_layers", "num_hidden_layers"), "model.layers"),
    **dict.fromkeys(("n_embd", "d_model", "hidden_size"), "model.width"),
    **dict.fromkeys(("n_head", "n_heads", "num_heads"), "model.heads"),
}


def replacement(key: object) -> str | None:
    """As a sentence. The key may be written as a flag."""
    found = REPLACEMENTS.get(str(key).lstrip("-").replace("-", "_"))
    return found and f"Here that is {found}."
