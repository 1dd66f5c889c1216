"""Turns a record into an example: a text, a chat, a preference pair, an RL problem or a benchmark item."""
