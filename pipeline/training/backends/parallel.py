"""Spreads a model over several processes: DDP, or FSDP2. Both average the gradients."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pipeline.devices.distributed import Distributed
from pipeline.devices.runtime import Runtime
from pipeline.models.base import Role
from pipeline.training.objectives import ModelWithLoss


def tables(model_with_loss: ModelWithLoss) -> dict[str, Tensor]:
    roles = model_with_loss.model.roles()
    return {
        name: weight for name, weight in model_with_loss.model.trained_parameters().items() if roles[name] == Role.TABLE
    }


def replicate(model_with_loss: ModelWithLoss) -> nn.parallel.DistributedDataParallel:
    """Wraps the model in DDP. NCCL cannot add sparse gradients, so the n-gram tables are left to `average_rows`."""
    wrapper = nn.parallel.DistributedDataParallel
    # All processes built the same model from the same seed, and each keeps tallies of its own in its buffers.
    is_renamed = "forward_sync_buffers" in inspect.signature(wrapper).parameters  # From torch 2.13 on.
    own_buffers: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
    # DDP takes on the weights that need a gradient when it is built.
    left_out = tables(model_with_loss).values()
    for table in left_out:
        table.requires_grad_(False)
    replica = wrapper(
        model_with_loss, init_sync=False, find_unused_parameters=model_with_loss.model.skips_weights, **own_buffers
    )
    for table in left_out:
        table.requires_grad_(True)
    return replica


def average_rows(table: Tensor, distributed: Distributed) -> None:
    if table.grad is not None:
        gradient = table.grad.coalesce()
        rows = distributed.all_gather(gradient.indices()[0])
        values = distributed.all_gather(gradient.values())
        table.grad = torch.sparse_coo_tensor(
            rows[None], values / distributed.world_size, table.shape, check_invariants=False
        )


class _ReduceInBf16:
    """FSDP's own `reduce_dtype` would also add up the micro-batches in bf16."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        reduced = torch.empty_like(output_tensor, dtype=torch.bfloat16)
        # The second is its name before torch 2.13.
        reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        reduce_scatter(reduced, input_tensor.bfloat16(), op, group)
        output_tensor.copy_(reduced)


def shard(model_with_loss: ModelWithLoss, runtime: Runtime, *, bf16: bool) -> None:
    """Moves one block at a time from the host to the device, so that the whole model never has to fit there.

    With `bf16`, weights and gradients are sent between processes in bf16. The shards stay in float32.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(runtime.device.type, (runtime.distributed.world_size,))
    policy = MixedPrecisionPolicy(torch.bfloat16 if bf16 else None, torch.float32, cast_forward_inputs=False)
    for module in (*model_with_loss.model.blocks, model_with_loss):
        sharded: Any = fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
        if bf16:
            sharded.set_custom_reduce_scatter(_ReduceInBf16())


def set_fsdp_accumulation(model_with_loss: Any, *, is_last: bool, is_only: bool) -> None:
    """Between the micro-batches of a step, each process keeps the whole weights and its whole gradients."""
    model_with_loss.set_requires_gradient_sync(is_last)
    model_with_loss.set_reshard_after_backward(is_last)
    model_with_loss.set_reshard_after_forward(is_only)
