"""The length of a run, which a time budget changes on the way.

The learning rate, the shortcuts and the snapshots are scheduled for the run's first length. When the length changes,
the rest of that schedule is stretched or squeezed evenly over the remaining steps. So the list of changes is all that
is needed to resume or to repeat the run.
"""

from collections.abc import Sequence


class StepBudget:
    def __init__(self, plans: Sequence[tuple[int, int]]) -> None:
        """Each plan is a step, and the length that the run has from there on. The first is for step 0."""
        self.plans = list(plans)

    @property
    def first_steps(self) -> int:
        return self.plans[0][1]

    @property
    def steps(self) -> int:
        return self.plans[-1][1]

    def replanned(self, step: int, length: int) -> list[tuple[int, int]]:
        return [*(plan for plan in self.plans if plan[0] < step), (step, length)]

    def position(self, step: int) -> float:
        """The step of the first plan's schedule that corresponds to this step."""
        if step >= self.steps:
            return self.first_steps
        position = 0.0
        ends = [*(start for start, _ in self.plans[1:]), step]
        for (start, length), end in zip(self.plans, ends, strict=True):
            position += (self.first_steps - position) * max(0, min(step, end) - start) / (length - start)
        return position
