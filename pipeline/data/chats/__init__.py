"""From chats to packed tensors."""
