"""Models of `transformers`, and LoRA adapters on them."""
