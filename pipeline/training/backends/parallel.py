"""Spreads a model over several processes: DDP, or FSDP2. Both average the gradients."""

import torch
from torch import Tensor, nn

from pipeline.devices.distributed import Distributed
from pipeline.devices.runtime import Runtime
from pipeline.models.base import Role
from pipeline.training.objectives import Scorer


def tables(scorer: Scorer) -> dict[str, Tensor]:
    roles = scorer.model.roles()
    return {name: weight for name, weight in scorer.model.trained_parameters().items() if roles[name] == Role.TABLE}


def replicate(scorer: Scorer) -> nn.parallel.DistributedDataParallel:
    """NCCL cannot add sparse gradients, so the tables are left to `average_rows`."""
    wrapper = nn.parallel.DistributedDataParallel  # It has no public way to leave a weight out.
    wrapper._set_params_and_buffers_to_ignore_for_model(scorer, [f"model.{name}" for name in tables(scorer)])
    # All processes built the same model from the same seed, and each keeps tallies of its own in its buffers.
    return wrapper(
        scorer, init_sync=False, forward_sync_buffers=False, find_unused_parameters=scorer.model.skips_weights
    )


def average_rows(table: Tensor, distributed: Distributed) -> None:
    if table.grad is not None:
        gradient = table.grad.coalesce()
        rows = distributed.all_gather(gradient.indices()[0])
        values = distributed.all_gather(gradient.values())
        table.grad = torch.sparse_coo_tensor(
            rows[None], values / distributed.world_size, table.shape, check_invariants=False
        )


def shard(scorer: Scorer, runtime: Runtime) -> None:
    """Moves one block at a time from the host to the device, so that the whole model never has to fit there."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(runtime.device.type, (runtime.distributed.world_size,))
    for module in (*scorer.model.blocks, scorer):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
