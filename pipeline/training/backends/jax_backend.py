"""The JAX back end. TorchAX traces the PyTorch model, and optax updates its weights.

The model itself is never moved to JAX, which would untie shared weights. It stays on the host, and each step calls
it with JAX arrays in place of its weights.
"""

import math
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pipeline.data.batch import Batch
from pipeline.data.seeding import stream_seed
from pipeline.devices.distributed import Distributed
from pipeline.devices.jax_devices import JaxRuntime, start_jax
from pipeline.errors import needing_extra
from pipeline.models.base import ForwardOptions
from pipeline.models.packing import document_lengths
from pipeline.training.backends.base import Backend
from pipeline.training.optim.param_groups import ParamGroupConfig

with needing_extra("jax", "a jax device"):
    import jax
    import jax.numpy as jnp
    import optax
    import torchax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec
    from torchax.interop import jax_view, torch_view

Arrays = dict[str, Any]
SHORTEST_REACH = 128


def _transform(config: ParamGroupConfig) -> Any:
    """The optax transformation of one parameter group, at its peak learning rate."""
    scalings = []
    if config.kind == "adamw":
        scalings = [optax.scale_by_adam(*config.betas, eps=config.eps)]
    elif config.kind == "muon":
        by_shape = optax.stateless_with_tree_map(lambda step, _: step * max(1, step.shape[0] / step.shape[1]) ** 0.5)
        axes = partial(jax.tree.map, lambda _: optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=0))
        scalings = [optax.contrib.scale_by_muon(beta=config.betas[0], weight_dimension_numbers=axes), by_shape]
    return optax.chain(*scalings, optax.add_decayed_weights(config.weight_decay), optax.scale(-config.lr))


class _ProductsInBf16(TorchFunctionMode):
    """TorchAX's own autocast fails on `torch.stack`."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function in (F.linear, F.scaled_dot_product_attention):
            arguments = [x.to(torch.bfloat16) if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments]
        return function(*arguments, **options or {})


def _recomputed(block: torch.nn.Module, x: Tensor, *rest: Any) -> Tensor:
    return torch_view(jax.checkpoint(lambda x: jax_view(block(torch_view(x), *rest)))(jax_view(x)))


def _reach(batch: Batch) -> int | None:
    """How far back attention must look: a power of two that no document exceeds. Each value is compiled once."""
    if batch.documents is None:
        return None
    longest = int(document_lengths(batch.documents, batch.unpadded_lengths).max())
    reach = max(SHORTEST_REACH, 1 << (longest - 1).bit_length())
    return reach if 2 * reach < batch.inputs.shape[1] else batch.inputs.shape[1]


class JaxBackend(Backend):
    dynamic_shapes = has_fused_kernels = updates_model = False
    _runtime: JaxRuntime

    @staticmethod
    def start(device: str, precision: str, threads: int, distributed: Distributed) -> JaxRuntime:
        return start_jax(device, precision, threads)

    def _prepare(self) -> None:
        model = self._model
        mesh = Mesh(np.array(self._runtime.devices), ("rows",))
        self._options = ForwardOptions(
            "one_hot" if self._runtime.platform == "tt" else "plain",
            recompute=_recomputed if self._grad_checkpoint else None,
        )
        self._everywhere = NamedSharding(mesh, PartitionSpec())
        self._by_rows = NamedSharding(mesh, PartitionSpec(None, "rows"))
        self._weights = {name: self._array(weight) for name, weight in model.named_parameters()}
        self._buffers = {name: self._array(buffer) for name, buffer in model.named_buffers()}
        labels = {name: role.value for name, role in model.roles().items()}
        param_groups = {
            role.value: _transform(config)
            for role, config in self._param_groups.items()
            if role.value in labels.values()
        }
        self._optimizer = optax.partition(param_groups, labels)
        self._moments = jax.device_put(self._optimizer.init(self._weights), self._everywhere)
        self._step = jax.jit(
            self._train_step, donate_argnums=(0, 1), static_argnames="reach", out_shardings=self._everywhere
        )
        self._score = jax.jit(self._eval_step, static_argnames="reach", out_shardings=self._everywhere)

    def _array(self, tensor: Tensor) -> Any:
        return jax.device_put(tensor.detach().numpy().copy(), self._everywhere)

    def _stacked(self, batch: Batch) -> Arrays:
        """[micro-batches, rows, …], padded so that every device gets as many whole pairs or rows."""
        unit = len(self._runtime.devices) * batch.rows_per_example
        rows = unit * math.ceil(max(1, self._micro_tokens // batch.inputs.shape[1]) / unit)
        padded = self._shapes(batch).padded(rows * math.ceil(len(batch) / rows))
        arrays = padded.arrays()
        return jax.tree.map(lambda x: jax.device_put(x.reshape(-1, rows, *x.shape[1:]), self._by_rows), arrays)

    def _sums(
        self, weights: Arrays, buffers: Arrays, inputs: Arrays, key: Any, reach: int | None
    ) -> tuple[Any, Arrays]:
        env = torchax.default_env()
        state = {f"model.{name}": array for name, array in (weights | buffers).items()}
        bf16 = self._runtime.precision == "bf16"
        with (
            env,
            env.override_property(prng=key),
            _ProductsInBf16() if bf16 else nullcontext(),
            jax.default_matmul_precision("default" if bf16 else "highest"),
        ):
            arguments = torch_view(inputs), replace(self._options, reach=reach)
            sums = jax_view(torch.func.functional_call(self._model_with_loss, torch_view(state), arguments))
        return sums.pop("total"), sums

    def _train_step(
        self,
        weights: Arrays,
        moments: Any,
        buffers: Arrays,
        inputs: Arrays,
        share: Any,
        lr_scale: Any,
        seed: Any,
        reach: int | None,
    ) -> tuple[Arrays, Any, Arrays]:
        self._set_train_mode()

        def accumulate(total: Arrays, micro: tuple[Arrays, Any]) -> tuple[Arrays, Arrays]:
            gradients, sums = jax.grad(self._sums, has_aux=True)(weights, buffers, *micro, reach)
            return optax.tree.add(total, gradients), sums

        keys = jax.random.split(jax.random.key(seed), len(inputs["inputs"]))
        gradients, sums = jax.lax.scan(accumulate, optax.tree.zeros_like(weights), (inputs, keys))
        norm = optax.tree.norm(gradients) * share
        factor = share * (jnp.minimum(1, self._grad_clip / (norm + 1e-6)) if self._grad_clip else 1)
        updates, moments = self._optimizer.update(optax.tree.scale(factor, gradients), moments, weights)
        metrics = {name: values.sum() * share for name, values in sums.items()} | {"grad_norm": norm}
        return optax.apply_updates(weights, optax.tree.scale(lr_scale, updates)), moments, metrics

    def _eval_step(self, weights: Arrays, buffers: Arrays, inputs: Arrays, reach: int | None) -> Arrays:
        self._model.eval()
        return jax.lax.map(partial(self._sums, weights, buffers, key=jax.random.key(0), reach=reach), inputs)[1]

    def update(self, step: int, batch: Batch, lr_scale: float) -> dict[str, Any]:
        numbers = 1 / max(1, batch.count), lr_scale
        seed = np.uint32(stream_seed(self._seed, "dropout", step) % 2**32)
        self._weights, self._moments, metrics = self._step(
            self._weights,
            self._moments,
            self._buffers,
            self._stacked(batch),
            *map(np.float32, numbers),
            seed,
            reach=_reach(batch),
        )
        # The loss can be ready before the update is, and a time that ended there would be too short.
        jax.block_until_ready(self._weights)
        return dict(metrics)

    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        sums = []
        count = 0
        for micro in (micro for batch in batches for micro in batch.split(self._micro_tokens) if micro.count):
            sums.append(self._score(self._weights, self._buffers, self._stacked(micro), reach=_reach(micro)))
            count += micro.count
        return {name: math.fsum(float(part[name].sum()) for part in sums) / count for name in sums[0]}

    def per_row_metric(self, batch: Batch, name: str) -> Tensor:
        values = self._score(self._weights, self._buffers, self._stacked(batch), reach=_reach(batch))[name]
        return torch.from_numpy(np.array(values)).flatten()[: len(batch)]

    def weights(self) -> dict[str, Tensor]:
        return {name: torch.from_numpy(np.array(array)) for name, array in self._weights.items()}

    def _moment_names(self) -> list[str]:
        return [f"optimizer/{jax.tree_util.keystr(path)}" for path, _ in jax.tree.leaves_with_path(self._moments)]

    def state_dict(self) -> dict[str, Tensor]:
        moments = zip(self._moment_names(), jax.tree.leaves(self._moments), strict=True)
        state = {f"model/{name}": tensor for name, tensor in self.weights().items()}
        return state | {name: torch.from_numpy(np.array(array)) for name, array in moments}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._weights = {name: self._array(state[f"model/{name}"]) for name in self._weights}
        moments = [self._array(state[name]) for name in self._moment_names()]
        self._moments = jax.tree.unflatten(jax.tree.structure(self._moments), moments)
