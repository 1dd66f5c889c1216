"""The log-probabilities of held-out preference pairs, and the metrics of DPO."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.numpy import load_file

from pipeline.config.metrics import PAIR_LOG_PROBS
from pipeline.data.batches import PackedChats
from pipeline.evaluation.likelihood import log_probabilities
from pipeline.evaluation.packed_chats import validation_digests
from pipeline.evaluation.scoring import Outputs, OutputsByKind, identify
from pipeline.evaluation.uncertainty import Estimate, mean
from pipeline.models.folders import SavedModel
from pipeline.training.objectives import wins


class PairLogProbs(NamedTuple):
    chosen: float
    rejected: float
    reference_chosen: float
    reference_rejected: float

    @property
    def margin(self) -> float:
        """How much more the chosen answer has gained over the reference model than the rejected one has."""
        return (self.chosen - self.reference_chosen) - (self.rejected - self.reference_rejected)


def preference_accuracy(pairs: Sequence[PairLogProbs]) -> Estimate:
    return mean(wins(torch.tensor([pair.margin for pair in pairs])).tolist())


def chosen_is_likelier(pairs: Sequence[PairLogProbs]) -> Estimate:
    return mean(pair.chosen > pair.rejected for pair in pairs)


def pair_outputs(saved: SavedModel, folder: Path, reference_folder: Path) -> OutputsByKind:
    """The rows alternate between a pair's chosen answer and its rejected one."""
    policy = log_probabilities(saved.model, PackedChats.of(folder, "val")).reshape(-1, 2).tolist()
    reference = load_file(reference_folder / "reference.safetensors")["val"].reshape(-1, 2).tolist()
    pairs = [PairLogProbs(*ours, *theirs) for ours, theirs in zip(policy, reference, strict=True)]
    return {PAIR_LOG_PROBS: Outputs(pairs, identify(validation_digests(folder, with_prompts=True)), len(pairs))}
