"""What the back ends that keep their weights in PyTorch share: micro-batches, evaluation, saving and restoring."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from pipeline.data.batch import IGNORE, Batch
from pipeline.data.seeding import stream_seed
from pipeline.devices.transfer import to_device
from pipeline.models.abilities import SupportsTallies
from pipeline.models.base import ForwardOptions
from pipeline.models.flat_batch import FlatBatch, Sequences
from pipeline.models.flat_packing import FlatPacking
from pipeline.models.packing import Packing, document_lengths
from pipeline.training.backends.base import Backend
from pipeline.training.objectives import Sums
from pipeline.training.optim.shards import full_tensor, local_shard, shard_like


class TorchBase(Backend):
    def _split_batch(self, batch: Batch) -> tuple[dict[int, Batch], int]:
        """Splits this process's batch into micro-batches, keyed by their index in the global batch.

        Also returns the loss's denominator: `Batch.count` summed over all processes.

        Processes exchange tensors during a pass. So a micro-batch is skipped only if it has no targets in any of them.
        """
        distributed = self._runtime.distributed
        micro_batches = batch.split(self._micro_tokens)
        counts = distributed.sums([micro.count for micro in micro_batches])
        first_index = distributed.rank * len(micro_batches)
        return {first_index + index: micro for index, micro in enumerate(micro_batches) if counts[index]}, sum(counts)

    @property
    def _eval_options(self) -> ForwardOptions:
        return ForwardOptions(self._objective.loss_form, few_shapes=not self._runtime.on_cpu)

    def _train_options(self, step: int, micro_batch: int) -> ForwardOptions:
        seed = None if self._objective.has_reference else stream_seed(self._seed, "pass", step, micro_batch)
        return replace(self._eval_options, seed=seed, tally=True, compiled=self._compiled)

    def _flat(self, batch: Batch) -> FlatBatch | None:
        """The batch as a flat list, if that is shorter and the model can take it as one row."""
        if not self._shapes.flat:
            return None
        share = self._shapes.flat == "shared"
        sequences = Sequences.with_targets(batch.inputs, batch.documents, batch.targets != IGNORE, share=share)
        fits = 0 < sequences.token_count <= min(batch.inputs.size - 1, self._model.settings.max_seq_len)
        return FlatBatch(sequences, batch.inputs.size) if fits else None

    def _forward(self, micro: Batch, options: ForwardOptions, model_with_loss: torch.nn.Module | None = None) -> Sums:
        """The forward pass: runs the model and the objective on one micro-batch."""
        batch = self._shapes(micro)
        device = self._runtime.device
        # The targets stay on the host, so that finding the ignored ones doesn't wait for the device.
        tensors = {
            name: torch.tensor(array) if name == "targets" else to_device(array, device)
            for name, array in batch.arrays().items()
        }
        if flat := self._flat(batch):
            options = replace(options, packing=FlatPacking(flat, device))
        elif batch.documents is not None:
            lengths = document_lengths(batch.documents, batch.unpadded_lengths)
            options = replace(options, packing=Packing(tensors["documents"], lengths))
        with self._runtime.autocast():
            return (model_with_loss or self._model_with_loss)(tensors, options)

    def _all_reduce_sums(self, micro_sums: list[Sums], dtype: torch.dtype = torch.float32) -> Sums:
        """Adds up the sums of the micro-batches of all processes."""
        if not micro_sums:
            return {name: torch.zeros((), device=self._runtime.device) for name in ("total", "loss")}
        sums = torch.stack([torch.stack([value.detach().float() for value in one.values()]) for one in micro_sums])
        sums = (sums.cpu() if dtype == torch.float64 else sums).to(dtype).sum(0)
        self._runtime.distributed.all_reduce([sums])
        return dict(zip(micro_sums[0], sums, strict=True))

    def _after_update(self) -> dict[str, Tensor]:
        """Lets a model act on what it counted in this step, such as the load of its experts. Returns its metrics."""
        if not isinstance(self._model, SupportsTallies):
            return {}
        self._runtime.distributed.all_reduce(self._model.tallies())
        return self._model.after_update()

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        self._model.eval()
        micro_sums = []
        total_count = 0
        # A second compilation, for evaluation, would cost more than it saves.
        with torch.compiler.set_stance("force_eager") if self._compiled else nullcontext():
            for batch in batches:
                micro_batches, count = self._split_batch(batch)
                micro_sums += [self._forward(micro, self._eval_options) for micro in micro_batches.values()]
                total_count += count
        sums = self._all_reduce_sums(micro_sums, torch.float64)
        return {name: float(value) / total_count for name, value in sums.items() if name != "total"}

    @torch.no_grad()
    def per_row_metric(self, batch: Batch, name: str) -> Tensor:
        self._model.eval()
        return self._forward(batch, self._eval_options)[name].cpu()

    @abstractmethod
    def _optimizer_state(self) -> dict[str, Tensor]: ...

    def _state(self) -> dict[str, Tensor]:
        state = {f"model/{name}": tensor for name, tensor in self._model.trained_state().items()}
        return state | {f"optimizer/{name}": tensor for name, tensor in self._optimizer_state().items()}

    def weights(self) -> dict[str, Tensor]:
        return {name: full_tensor(tensor).cpu().contiguous() for name, tensor in self._model.trained_state().items()}

    def state_dict(self) -> dict[str, Tensor]:
        return {name: full_tensor(tensor).cpu().contiguous() for name, tensor in self._state().items()}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self._state().items():
            local_shard(tensor).copy_(shard_like(state[name], tensor))
