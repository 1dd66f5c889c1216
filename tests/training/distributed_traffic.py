"""Measures what one step sends between two processes, and counts the matrices that each orthogonalises."""

from collections import Counter
from unittest.mock import patch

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
    with Traffic() as traffic, patch.object(muon, "orthogonalise", wraps=muon.orthogonalise) as orthogonalise:
        figures = backend.update(0, Batch(rows[:, :-1], rows[:, 1:]), 1.0)
    stacks = [call.args[0] for call in orthogonalise.call_args_list]
    matrices = [len(stack) for stack in stacks if stack.shape[1] <= stack.shape[2]]  # A tall one calls it twice.
    return {"calls": traffic.calls, "matrices": sum(matrices), **{name: float(one) for name, one in figures.items()}}


def measure_traffic(both):
    """`both` joins the two processes."""
    return {
        "one": step(Distributed(), "fp32", 8, sharded=False),
        "ddp": step(both, "fp16", 1, sharded=False),
        "fsdp": step(both, "bf16", 1, sharded=True),
    }
