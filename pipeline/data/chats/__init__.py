"""Selects, tokenises and packs the chats and the preference pairs."""
