"""Prints the last lines of a successful run: scores, warnings, where the results are, and what to do next."""

from collections.abc import Iterator
from typing import Any

from pipeline.engine.console.commands import Commands, arguments_to_try
from pipeline.engine.console.progress_display import Warnings
from pipeline.engine.console.scores import Evaluation
from pipeline.engine.jobs.job_output import job_name, stored_warnings
from pipeline.engine.planning.results import SMOKE, Target, targets
from pipeline.engine.snakemake.adapter import SnakemakeAdapter
from pipeline.engine.terminal import WARNING, duration, show
from pipeline.store.entries import Entry
from pipeline.store.jobs import STORE
from pipeline.store.publishing import Publication, published
from pipeline.store.runs import run_id

MOST_RUNS = 12
Records = dict[str, dict[str, Any]]


class Summary:
    """Each variant is identified by its prefix, the folder below `results/` that it is published in."""

    def __init__(self, adapter: SnakemakeAdapter, commands: Commands) -> None:
        self._adapter = adapter
        self._commands = commands
        self._plan = adapter.plan
        self._plan.compare_with_store()
        records = published(STORE)
        asked = {target.prefix for target in adapter.asked_results.values() if target.stage.trains}
        self._is_smoke_test = asked == {SMOKE}
        self._home = SMOKE if self._is_smoke_test else ""
        self._current = {
            prefix: [target for target in targets(adapter.pipeline, prefix) if self._is_current(target, records)]
            for prefix in self._plan.variants
            if prefix == self._home or prefix in asked - {SMOKE}
        }
        self._prefixes = [prefix for prefix in self._current if prefix in asked and self._models(prefix)]

    def _is_current(self, target: Target, records: Records) -> bool:
        """Whether the result is published, and is the one that this config gives."""
        publication = self._plan.publications.get(target.name)
        if publication is None or any(part.key in self._plan.pending for part in publication.parts):
            return False
        return publication.is_current(STORE, records)

    def _models(self, prefix: str) -> dict[str, str]:
        """The model folder of each training stage."""
        models = (target for target in self._current[prefix] if target.stage.trains)
        return {target.stage.name: self._commands.path(target.path("model")) for target in models}

    def _evaluation(self, prefix: str) -> tuple[Publication, Evaluation] | None:
        target = next((target for target in self._current[prefix] if target.result.concludes), None)
        if not target:
            return None
        publication = self._plan.publications[target.name]
        return publication, Evaluation(Entry(STORE / publication.parts[-1].entry))

    def _scores(self, prefix: str, model: str, before: Records) -> list[str]:
        if not (found := self._evaluation(prefix)):
            return []
        publication, now = found
        earlier = before.get(publication.name, {}).get("entries")
        return now.scores_against(Evaluation(Entry(STORE / earlier[-1])) if earlier else None, model)

    def _one_run(self, prefix: str, before: Records) -> Iterator[str]:
        training = self._plan.variants[prefix].training
        for stage in self._models(prefix):
            scores = self._scores(prefix, stage, before)
            yield f"Run {run_id(training[stage])}{':' if scores else ''}"
            yield from (f"- {score}" for score in scores)

    def _several_runs(self, before: Records) -> Iterator[str]:
        """Each model's first score. The runs are in the order of the config: the report ranks them."""
        for prefix in self._prefixes[:MOST_RUNS]:
            variant = self._plan.variants[prefix]
            models = list(self._models(prefix))
            scores = [f"{stage} {score}" for stage in models for score in self._scores(prefix, stage, before)[:1]]
            name = f"{variant.name or 'base'} ({run_id(variant.training[models[-1]])})"
            yield f"- {name}{': ' if scores else ''}{'; '.join(scores)}"
        if len(self._prefixes) > MOST_RUNS:
            yield f"- and {len(self._prefixes) - MOST_RUNS:,} more runs"

    def _warnings(self, seen: Warnings) -> list[str]:
        """The warnings of this run's jobs, of planning, and the stored ones of jobs that did not have to run."""
        for job in self._plan.graph.ancestors(self._adapter.asked).values():
            for text in stored_warnings(Entry.of(STORE, job)):
                seen.add(job_name(job), text)
        of_jobs = seen.lines()
        # Skip a planning warning that a job has repeated.
        planned = (text for text in self._adapter.warnings if text.lower() not in " ".join(of_jobs).lower())
        return [*(f"snakelm: {text}" for text in planned), *of_jobs]

    @property
    def _report(self) -> Target | None:
        return next((one for one in self._current[self._home] if one.stage.compares), None)

    def _locations(self) -> Iterator[str]:
        if len(self._prefixes) > 1:
            yield f"Models: {self._commands.path('results/experiments')}/"
        if len(self._prefixes) == 1 or "" in self._prefixes:
            *_, folder = self._models(self._prefixes[0]).values()
            yield f"{'Model' if len(self._prefixes) == 1 else 'Base model'}: {folder}"
        for target in self._current[self._home]:
            if target.result.on_request:
                yield f"{target.stage.title}: {self._commands.path(target.path(''))}/"
        if report := self._report:
            yield f"Report: {self._commands.path(report.path('report.html'))}"

    def _next_commands(self) -> Iterator[str]:
        if self._is_smoke_test or not self._prefixes:
            if self._is_smoke_test or not self._report:
                yield "Next, the whole run:"
                yield f"  {self._commands.for_the_report()}"
            return
        if not self._report:
            yield "Next, for the scores and the report:"
            yield f"  {self._commands.for_the_report()}"
        variant = self._plan.variants[self._prefixes[0]]
        *_, (stage, folder) = self._models(self._prefixes[0]).items()
        if (found := self._evaluation(self._prefixes[0])) and found[1].has_labels_or_json():
            yield "Next, predict for a file of your own:"
            yield f"  {self._commands.snakelm('predict', folder, 'FILE', '--output', 'predictions.csv')}"
        elif not variant.setup.stand_in:  # Without a real tokenizer there is no text to generate.
            yield f"{'Next,' if self._report else 'Or'} try {'a' if len(self._prefixes) > 1 else 'the'} model:"
            yield f"  {self._commands.snakelm(*arguments_to_try(variant, variant.training[stage], folder))}"

    def print_results(self) -> None:
        if lines := [*self._locations(), *self._next_commands()]:
            show("\n".join(lines))

    def print_all(self, seconds: float, before: Records, seen: Warnings) -> None:
        """`before` is what was published when the run began."""
        lines = ["", f"{'The smoke test passed' if self._is_smoke_test else 'Finished'} in {duration(seconds)}."]
        if len(self._prefixes) > 1:
            lines += self._several_runs(before)
        elif self._prefixes and not self._is_smoke_test:  # A smoke test's scores mean nothing.
            lines += self._one_run(self._prefixes[0], before)
        if any("±" in line for line in lines):
            lines.append("± is the standard error.")
            if (found := self._evaluation(self._prefixes[0])) and found[1].answered_validation_chats():
                lines.append(
                    "The scored chats also chose the weights. For a test that chooses nothing, set data.chat_test."
                )
        show("\n".join(lines))
        for line in self._warnings(seen):
            show(line, WARNING)
        self.print_results()
