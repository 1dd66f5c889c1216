"""TorchTitan's Qwen3 flavours."""
