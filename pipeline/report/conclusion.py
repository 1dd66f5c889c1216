"""The sentences that open the report: what a run achieved, and which of several runs is best."""

import statistics
from collections.abc import Iterator
from dataclasses import replace

from scipy.special import stdtrit

from pipeline.config.families import FOREIGN_FAMILY
from pipeline.config.scores import Score, headline_scores, main_score, read_scores
from pipeline.config.training_stages import is_chat_stage
from pipeline.report.ranking import Ranking
from pipeline.report.runs import UNEQUAL_BUDGET, Run
from pipeline.report.sharing import shareable_text


def _model_sentence(run: Run) -> str:
    size = f"{run.first['parameters']:,} parameters"
    arch = run.first["resolved"]["model"]["arch"]
    if names := [name for key in run.keys("adopt") if (name := run.jobs[key]["settings"].get("hub"))]:
        return f"A model of {size} that started as {names[0]}."
    return f"A model of {size}." if arch == FOREIGN_FAMILY else f"A {arch} model of {size}."


def _result(score: Score) -> str:
    """Such as `1.455 bits per byte on 80 held-out documents (standard error 0.019), where … gets 2.555`."""
    metric = score.metric
    text = f"{score.figure} {metric.title}{score.on_items('held-out')}"
    if score.standard_error is not None:
        text += f" (standard error {metric.formatted(score.standard_error)})"
    if baselines := [f"{one.title} gets {metric.formatted(value)}" for one, value in score.baselines.items()]:
        text += f", where {' and '.join(baselines)}"
    return text if metric.higher_is_better else f"{text}. Lower is better"


def _change(before: Score, after: Score) -> str:
    text = f"from {before.figure} to {after.figure}{after.on_items('held-out')}"
    if before.standard_error is None or after.standard_error is None:
        return text
    errors = map(after.metric.formatted, (before.standard_error, after.standard_error))
    return f"{text} (standard errors {' and '.join(errors)})"


def _stage_sentences(run: Run, stage: str) -> Iterator[str]:
    title = run.title(stage)
    manifest = run.manifests[stage]
    if start := manifest.get("continued_from"):
        yield f"{title} continued {start['id']} from step {start['step']:,} to step {manifest['steps']:,}."
    if not is_chat_stage(stage):
        yield from (f"{title} reached {_result(score)}." for score in headline_scores(run.scores[stage], stage))
    elif after := main_score(run.scores[stage], stage):
        parents = run.stages[: run.stages.index(stage)]
        if parents and (before := main_score(run.scores[parents[-1]], stage)):
            yield f"{title} took the {after.metric.title} {_change(before, after)}."
        else:
            yield f"{title} reached {_result(after)}."


def describe(run: Run) -> str:
    sentences = [shareable_text(_model_sentence(run))]
    for stage in run.manifests:
        sentences += _stage_sentences(run, stage)
    already_told = [main_score(run.final, stage) for stage in run.tuned]
    for number, score in enumerate(score for score in run.chat_scores if score not in already_told):
        sentences.append(f"{'It also' if number else 'The final model'} scores {_result(score)}.")
    if run.has_init and (forgetting := run.final.get("forgetting")):
        change = _change(read_scores(run.scores[forgetting["since"]])["loss"], read_scores(run.final)["loss"])
        sentences.append(f"Over all fine-tuning, its loss on general text went {change}: {forgetting['rise']:+.1%}.")
    if "note" in run.final:
        sentences.append(f"Note: {run.final['note']}")
    return " ".join(sentences)


def _significance(ranking: Ranking, lead: float) -> str:
    """By Student's t-test at 5%, with the variance over seeds pooled from all groups."""
    spreads = [group.spread for group in ranking.groups if group.spread is not None]
    if not spreads:
        return "With one seed each, a small lead may be chance."
    best, second, *_ = ranking.groups
    noise = statistics.fmean(spread**2 for spread in spreads) ** 0.5
    degrees_of_freedom = sum(len(group.runs) - 1 for group in ranking.groups)
    standard_error = noise * (1 / len(best.runs) + 1 / len(second.runs)) ** 0.5
    extent = "more than" if lead > stdtrit(degrees_of_freedom, 0.975) * standard_error else "within what"
    return f"That lead is {extent} the seeds explain (they vary by {ranking.metric.formatted(noise)})."


def verdict(ranking: Ranking, failed: int) -> str:
    best, *others = ranking.groups
    metric = ranking.metric
    count = f"{len(ranking.runs) + failed} runs" + (f", of which {failed} gave no result" if failed else "")
    # All seeds are scored on the same items, so averaging them does not shrink the error that comes from the items.
    score = replace(best.scores[0], value=best.mean)
    text = f"Of {count}, {best.name} is best, with {score.with_error} {metric.title}."
    if not others:
        return text if best.spread is None else f"{text} Its seeds vary by {metric.formatted(best.spread)}."
    lead = abs(others[0].mean - best.mean)
    text += f" It leads {others[0].name} by {metric.formatted(lead)}"
    if (cost := best.runs[0].flops / others[0].runs[0].flops) > UNEQUAL_BUDGET:
        text += f" with {cost:.1f} times the FLOPs"
    return f"{text}. {_significance(ranking, lead)}"
