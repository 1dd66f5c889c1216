"""From a record to a text, a chat, a preference pair or a benchmark item, whatever its shape."""
