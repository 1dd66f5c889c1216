"""Luna, whose tokens are syllables with their features."""
