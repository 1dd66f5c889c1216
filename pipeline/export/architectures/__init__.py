"""The architectures of `transformers` that llama.cpp runs, and how it differs from each."""
