"""The length of a run, which a time budget changes on the way.

A run's course (its rates, shortcuts and snapshots) is laid out for the length that it had at first. When the length
changes, what is left of the course is spread evenly over the steps that are left. So the list of changes is all that
it takes to resume or to repeat the run.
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
        """How far along its course the run is after so many steps, in steps of the first plan."""
        if step >= self.steps:
            return self.first_steps
        position = 0.0
        ends = [*(start for start, _ in self.plans[1:]), step]
        for (start, length), end in zip(self.plans, ends, strict=True):
            position += (self.first_steps - position) * max(0, min(step, end) - start) / (length - start)
        return position
