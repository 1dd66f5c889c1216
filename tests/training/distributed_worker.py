"""Runs stored training jobs under one torchrun, since starting processes costs more than these jobs do."""

import importlib
import sys
from pathlib import Path

from pipeline.training.launch import main

if __name__ == "__main__":
    for path in sys.argv[1:]:
        sys.argv[1:] = [path]
        if main(importlib.import_module(f"pipeline.stages.train.{Path(path).parents[1].name}").STAGE):
            sys.exit(1)
