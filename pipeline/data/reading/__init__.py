"""From files, URLs and the Hub to documents and chats."""
