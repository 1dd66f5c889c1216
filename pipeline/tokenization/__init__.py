"""Text to ids, and the chat template."""
