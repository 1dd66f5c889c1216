"""What torchrun starts: `distributed_worker TRAFFIC_FILE JOB_FILE...` runs the training jobs, each in its project."""

import importlib
import json
import sys
from contextlib import chdir
from pathlib import Path

from pipeline.devices.distributed import Distributed
from pipeline.training.launch import main
from tests.training.distributed_traffic import measure_traffic

if __name__ == "__main__":
    traffic_file, *job_files = map(Path, sys.argv[1:])
    for path in job_files:
        stage = importlib.import_module(f"pipeline.stages.train.{path.parents[1].name}").STAGE
        sys.argv[1:] = [str(path)]
        with chdir(path.parents[4]):
            if main(stage):
                sys.exit(1)
    both = Distributed.join()
    traffic = measure_traffic(both)
    if both.is_main:
        traffic_file.write_text(json.dumps(traffic))
