"""`snakelm serve`: OpenAI's API for one model."""
