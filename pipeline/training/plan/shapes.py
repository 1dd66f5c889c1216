"""Chooses the tensor shapes of a run's micro-batches, from a sample of them.

Each new shape costs a GPU a plan or a compilation, so a run uses at most `MOST_SHAPES` of them.
"""

from pipeline.data.batches import Batches, RowDataset
from pipeline.models.base import LanguageModel
from pipeline.models.flat_packing import runs_flat
from pipeline.training.backends.base import Backend
from pipeline.training.backends.shapes import Shapes
from pipeline.training.objectives import Objective

SAMPLED_MICRO_BATCHES = 128


def packs_rows(rows: RowDataset, model: LanguageModel, objective: Objective, backend: type[Backend]) -> bool:
    """Whether several chats or answers share a row. A user's own loss gets one answer per row."""
    packs_pairs = model.runs_documents_apart and backend.dynamic_shapes and objective.loss_form == "recomputed"
    return model.settings.packs and (rows.rows_per_example == 1 or packs_pairs)


def flat_shapes(model: LanguageModel, objective: Objective, backend: type[Backend]) -> Shapes | None:
    """For chats in uncompiled PyTorch on a CPU, where any shape is cheap. None if the model must have rows."""
    if not (backend.flattens and model.runs_documents_apart and model.settings.packs) or objective.loss_form == "plain":
        return None
    if objective.has_reference:
        model.without_dropout()
    else:
        model.train()
    if runs_flat(model, share=True):
        return Shapes(flat="shared")
    return Shapes(flat="unshared") if runs_flat(model, share=False) else None


def choose_shapes(batches: Batches, micro_tokens: int, longest_row: int, *, packed: bool) -> Shapes:
    """Chooses how to reshape the micro-batches of chats or pairs. `packed` is the result of `packs_rows`.

    The sample starts at step 0, so that a resumed run chooses the same shapes.
    """
    if packed and batches.rows.rows_per_example == 1:
        # The chats were packed when they were stored. One long row widens its whole batch, so cut the others back.
        shorter_lengths = batches.rows.lengths[:-1]
        return Shapes("cut", shorter_lengths) if shorter_lengths else Shapes("whole")
    samples = []
    for step in range(SAMPLED_MICRO_BATCHES):
        samples += [micro for micro in batches.read(step).split(micro_tokens) if micro.count]
        if len(samples) >= SAMPLED_MICRO_BATCHES:
            break
    if not samples:
        return Shapes("whole")
    return Shapes.to_pack(samples, longest_row) if packed else Shapes.to_cut(samples)
