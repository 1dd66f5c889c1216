"""Under torchrun: prints what one step sends between the processes, and the matrices that each orthogonalises."""

import json
from collections import Counter

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pipeline.data.batch import Batch
from pipeline.devices.distributed import Distributed
from pipeline.devices.runtime import Runtime
from pipeline.training.optim import muon
from tests.models.families import backend_for, tiny


class Traffic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if str(operation).startswith("c10d._"):  # Those of FSDP.
            self.calls[f"{operation.__name__} {next(filter(torch.is_tensor, tree_leaves(arguments))).dtype}"] += 1
        return operation(*arguments, **options or {})


def step(distributed, precision, micro_rows, *, sharded):
    rows = (
        np.random.default_rng(0).integers(300, size=(8, 17)).reshape(distributed.world_size, -1, 17)[distributed.rank]
    )
    runtime = Runtime(torch.device("cpu"), precision, 1, distributed)
    backend = backend_for(tiny("qwen3")[0], "muon", runtime=runtime, micro_tokens=16 * micro_rows, sharded=sharded)
    matrices.clear()
    with Traffic() as traffic:
        figures = backend.update(0, Batch(rows[:, :-1], rows[:, 1:]), 1.0)
    return {"calls": traffic.calls, "matrices": sum(matrices), **{name: float(one) for name, one in figures.items()}}


if __name__ == "__main__":
    matrices, real = [], muon.orthogonalise
    muon.orthogonalise = lambda x, dtype: matrices.append(len(x) * (x.shape[1] <= x.shape[2])) or real(x, dtype)
    both = Distributed.join()
    steps = {
        "one": step(Distributed(), "fp32", 8, sharded=False),
        "ddp": step(both, "fp16", 1, sharded=False),
        "fsdp": step(both, "bf16", 1, sharded=True),
    }
    if both.is_main:
        print(json.dumps(steps))
