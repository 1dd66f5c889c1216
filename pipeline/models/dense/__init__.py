"""The dense decoder, saved as stock Qwen3 or stock Llama."""
