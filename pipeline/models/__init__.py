"""Model families, and the folders that they are saved in."""
