"""Scores and samples of trained models. Start at `evaluator.py`. The metrics are listed in `config/metrics.py`."""
