"""Moth, after tiny-agent in `riceharvest/moth`. Engram comes from DeepSeek."""
