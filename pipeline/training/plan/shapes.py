"""Chooses the tensor shapes of a run's micro-batches, from a sample of them.

Each new shape costs a GPU a plan or a compilation, so a run uses at most `MOST_SHAPES` of them.
"""

from pipeline.data.batches import Batches, RowDataset
from pipeline.models.base import LanguageModel
from pipeline.training.backends.base import Backend
from pipeline.training.backends.shapes import Shapes
from pipeline.training.objectives import Objective

SAMPLED_MICRO_BATCHES = 128


def fills_rows(rows: RowDataset, model: LanguageModel, objective: Objective, backend: type[Backend]) -> bool:
    """Whether several chats or answers share a row. A user's own loss gets one answer per row."""
    packs_pairs = model.runs_documents_apart and backend.many_shapes and objective.loss_form == "recomputed"
    return model.settings.packs and (rows.span == 1 or packs_pairs)


def choose_shapes(batches: Batches, micro_tokens: int, longest_row: int, *, filled: bool) -> Shapes:
    """For chats or pairs. The sample starts at step 0, so that a resumed run chooses the same shapes."""
    if filled and batches.rows.span == 1:
        # In a step with a long row, the other rows are cut back to their own length.
        return Shapes("cut", batches.rows.lengths[:-1]) if batches.rows.lengths[:-1] else Shapes("whole")
    samples = []
    for step in range(SAMPLED_MICRO_BATCHES):
        samples += [micro for micro in batches.read(step).split(micro_tokens) if micro.count]
        if len(samples) >= SAMPLED_MICRO_BATCHES:
            break
    if not samples:
        return Shapes("whole")
    return Shapes.to_pack(samples, longest_row) if filled else Shapes.to_cut(samples)
