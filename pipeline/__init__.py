"""snakelm: from text and chats to a small chat model."""
