"""Scores DPO's reference model on the policy's back end and in its precision, so that all margins start at 0."""

import numpy as np
from numpy.typing import NDArray

from pipeline.config.own_code import load_object
from pipeline.config.training import TrainSettings
from pipeline.data.batches import Batches, PreferencePairs, RowDataset, validation_batches
from pipeline.devices.distributed import ONE_PROCESS
from pipeline.models.base import LanguageModel
from pipeline.training.backends.base import Backend
from pipeline.training.backends.registry import BACKENDS
from pipeline.training.objectives import ROW_NLLS
from pipeline.training.optim.param_groups import param_group_configs
from pipeline.training.plan.kernels import Kernels, try_native, wants_native
from pipeline.training.plan.micro_batch import scoring_rows
from pipeline.training.plan.shapes import choose_shapes, flat_shapes, packs_rows


def _unscored(rows: RowDataset) -> PreferencePairs:
    return PreferencePairs(rows, np.zeros(len(rows), dtype=np.float32))


class ReferenceScorer:
    def __init__(
        self, model: LanguageModel, settings: TrainSettings, device: str, threads: int, train: RowDataset
    ) -> None:
        kind: type[Backend] = load_object(BACKENDS[settings.backend(device)])
        self.runtime = kind.start(device, settings.precision, threads, ONE_PROCESS)
        kernels = Kernels(kind)
        if wants_native(settings, device, self.runtime):
            kernels = try_native(settings, model, self.runtime, train.length, kind, sharded=False)
        kind = kernels.backend
        self._pairs_per_batch = scoring_rows("dpo", model, self.runtime, kind, _unscored(train), settings.batch_size)
        self._tokens = tokens = PreferencePairs.rows_per_example * self._pairs_per_batch * train.length
        shapes = None
        if not self.runtime.on_cpu:
            pairs = Batches(_unscored(train), settings.batch_size, 0)
            packed = packs_rows(pairs.rows, model, ROW_NLLS, kind)
            shapes = choose_shapes(pairs, tokens, model.settings.max_seq_len, packed=packed)
        elif train.fetch([0], [0], 1).inputs.ndim == 2:
            shapes = flat_shapes(model, ROW_NLLS, kind)
        param_groups = param_group_configs(
            settings, model.settings.width, tokens, 1, "reference", model.settings.embedding_std
        )
        self._backend = kind(
            model,
            param_groups,
            self.runtime,
            micro_tokens=tokens,
            grad_clip=0,
            seed=0,
            objective=ROW_NLLS,
            shapes=shapes,
            matmul=kernels.matmul,
        )

    def log_probabilities(self, rows: RowDataset) -> NDArray[np.float32]:
        """The summed log-probability of each row's target tokens."""
        pairs = _unscored(rows)
        batches = validation_batches(pairs, len(pairs), self._pairs_per_batch)
        micros = (micro for batch in batches for micro in batch.split(self._tokens) if micro.count)
        nlls = [self._backend.per_row_metric(micro, "nll_B").float().numpy() for micro in micros]
        return -np.concatenate(nlls)[: len(rows)]
