"""Labels and JSON as answers: finding their format in the training chats, and comparing two of them."""
