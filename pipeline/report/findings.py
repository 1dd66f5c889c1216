"""What the report says in words: its conclusion and its warnings."""

import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from scipy.special import stdtrit

from pipeline.config.families import FOREIGN_FAMILY
from pipeline.config.measures import PERCENT, Estimate, estimate, written
from pipeline.report import caveats
from pipeline.report.ranking import BITS_PER_BYTE, CHAT_LOSS, Ranking
from pipeline.report.runs import Run
from pipeline.report.scaling import Point
from pipeline.report.sharing import shareable_text

OVERFIT, MANY_DROPPED, UNEQUAL_BUDGET = 0.05, 0.2, 1.1
NEARLY_ALL_EQUAL = 0.95
SPIKE_WINDOW = 8
HELD_OUT_ELSEWHERE = "prompt held out elsewhere"  # In the manifests of RL before 0.3.0.
FEWEST_CONSTANT_MATCHES = 3
"""With fewer, the answers are free text, which is not meant to match exactly."""


def bytes_seen(run: Run) -> float | None:
    sizes = run.bytes_per_token
    return (
        run.manifests["pretrain"]["tokens"] * sizes["train"]
        if "train" in sizes and "pretrain" in run.manifests
        else None
    )


def flops(run: Run) -> float:
    return float(sum(manifest["flops"] for manifest in run.manifests.values()))


def scaling_points(ranking: Ranking) -> list[Point]:
    """Of the commonest family and token files. Where several settings share a size and a budget, the best counts."""
    kinds: dict[tuple[Any, ...], dict[tuple[float, float], Point]] = {}
    for group in ranking.groups if ranking.measure == BITS_PER_BYTE else ():
        run, made = group.runs[0], group.runs[0].manifests["pretrain"]
        point = Point(made["parameters"], made["tokens"], group.mean, made["flops"])
        kinds.setdefault((made["resolved"]["model"]["arch"], run.keys("tokens")), {}).setdefault(point[:2], point)
    return sorted(max(kinds.values(), key=len, default={}).values())


def _model_sentence(run: Run) -> str:
    size = f"{run.first['parameters']:,} parameters"
    arch = run.first["resolved"]["model"]["arch"]
    if names := [name for key in run.keys("adopt") if (name := run.jobs[key]["settings"].get("hub"))]:
        return f"A model of {size} that started as {names[0]}."
    return f"A model of {size}." if arch == FOREIGN_FAMILY else f"A {arch} model of {size}."


def _bits_sentence(run: Run, bits: Estimate) -> str:
    later = " before fine-tuning" if run.stages[-1] != "pretrain" else ""
    error = "" if bits.error is None else f" (standard error {bits.error:.3f})"
    sentence = f"It scores {bits.value:.3f} bits per byte{bits.extent('held-out')}{error}{later}"
    if "xz" in run.baselines:
        sentence += (
            f", where xz needs {run.baselines['xz']:.3f} and the untrained model {run.baselines['untrained']:.3f}"
        )
    return f"{sentence}. Fewer is better."


def _answers_sentence(run: Run) -> str:
    exact = estimate(run.final, "exact_match")
    sentence = f"Its exact match is {exact.figure(PERCENT)}{exact.extent('held-out')}"
    if "commonest_answer" in run.baselines:
        constant = written(run.baselines["commonest_answer"], PERCENT)
        sentence += f", where always giving the commonest answer gets {constant}"
    return f"{sentence}."


def _change(before: Estimate, after: Estimate) -> str:
    text = f"from {before.value:.3f} to {after.value:.3f}{after.extent('held-out')}"
    if before.error is None or after.error is None:
        return text
    return f"{text} (standard errors {before.error:.3f} and {after.error:.3f})"


def _change_in(run: Run, stage: str, key: str) -> str:
    """From the model before that stage to the stage's own."""
    parent = run.stages[run.stages.index(stage) - 1]
    return _change(estimate(run.scores[parent], key), estimate(run.scores[stage], key))


def describe(run: Run) -> str:
    final = run.final
    sentences = [shareable_text(_model_sentence(run))]
    for stage, manifest in run.manifests.items():
        if start := manifest.get("continued_from"):
            steps = f"step {start['step']:,} of {start['id']} to step {manifest['steps']:,}"
            sentences.append(f"{run.title(stage)} went on from {steps}.")
    if bits := BITS_PER_BYTE.estimate(run):
        sentences.append(_bits_sentence(run, bits))
    if "note" in final:
        sentences.append(f"Its held-out loss is {estimate(final, 'loss').text()}; {final['note']}")
    if "sft" in run.scores:
        sentences.append(f"Fine-tuning took the chat loss {_change_in(run, 'sft', 'chat_loss')}.")
    if "exact_match" in final:
        sentences.append(_answers_sentence(run))
    if "dpo" in run.scores:
        share = estimate(run.scores["dpo"], "preference_accuracy")
        sentences.append(
            f"DPO took the preference accuracy from 50% to {share.figure(PERCENT)}{share.extent('held-out')}."
        )
    if "rl" in run.scores:
        sentences.append(f"Reinforcement learning took the reward {_change_in(run, 'rl', 'reward')}.")
    if run.has_init and (forgetting := final.get("forgetting")):
        change = _change(estimate(run.scores[forgetting["since"]], "loss"), estimate(final, "loss"))
        sentences.append(f"Over all fine-tuning, its loss on general text went {change}: {forgetting['rise']:+.1%}.")
    return " ".join(sentences)


def verdict(ranking: Ranking, failed: int) -> str:
    best, *others = ranking.groups
    count = f"{len(ranking.runs) + failed} runs" + (f", of which {failed} gave no result" if failed else "")
    # The runs of a group are scored on the same items, so their mean is no surer of other items than one run is.
    first = ranking.measure.estimate(best.runs[0])
    assert first, "runs are ranked by a score that they all have"
    score = replace(first, value=best.mean)
    text = f"Of {count}, {best.name} is best,{score.extent()} at {score.figure()} {ranking.measure.label}."
    if not others:
        return text + (f" Over its seeds that varies by {best.spread:.3f}." if best.spread is not None else "")
    gap, spreads = (
        abs(others[0].mean - best.mean),
        [group.spread for group in ranking.groups if group.spread is not None],
    )
    text += f" It leads {others[0].name} by {gap:.3f}"
    if (cost := flops(best.runs[0]) / flops(others[0].runs[0])) > UNEQUAL_BUDGET:
        text += f" with {cost:.1f} times the FLOPs"
    if not spreads:
        return text + ". With one seed each, a small lead may be chance."
    noise = statistics.fmean(spread**2 for spread in spreads) ** 0.5
    # Student's t-test at 5%, with the spread of all groups pooled.
    freedom = sum(len(group.runs) - 1 for group in ranking.groups)
    clear = gap > stdtrit(freedom, 0.975) * noise * (1 / len(best.runs) + 1 / len(others[0].runs)) ** 0.5
    extent = "more than" if clear else "within what"
    return f"{text}. That lead is {extent} the seeds explain (they vary by {noise:.3f})."


def spikes(records: Sequence[dict[str, Any]]) -> list[int]:
    """The steps whose loss is far above that of the records just before."""
    found = []
    for index in range(SPIKE_WINDOW + 1, len(records)):
        before = [record["loss"] for record in records[index - SPIKE_WINDOW : index]]
        usual = statistics.median(before)
        noise = statistics.median(abs(loss - usual) for loss in before)
        if records[index]["loss"] > max(*before, usual + max(0.5, 0.2 * usual, 10 * noise)):
            found.append(records[index]["step"])
    return found


def harmful_spikes(records: Sequence[dict[str, Any]]) -> list[int]:
    """Those across which the validation loss rose too. Any other was only a hard batch, or did no lasting harm."""
    validated = itertools.pairwise(record for record in records if "val_loss" in record)
    rises = [(old["step"], new["step"]) for old, new in validated if new["val_loss"] > old["val_loss"] + OVERFIT]
    return [step for step in spikes(records) if any(start < step <= end for start, end in rises)]


def _against_chance(tasks: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    """A guess at a free answer is never right, so there any right answer beats it."""
    known = {name: own for name, own in tasks.items() if own["chance"] is not None}
    if guessed := [name for name, own in known.items() if own["score"] <= own["chance"]]:
        yield f"The score is no better than chance on: {', '.join(guessed)}."
    unclear = [
        name
        for name, own in known.items()
        if 0 < own["chance"] < own["score"] <= own["chance"] + 2 * (own["stderr"] or 0)
    ]
    if unclear:
        yield f"The score is within two standard errors of chance on: {', '.join(unclear)}."


def no_better_than_baselines(run: Run) -> Iterator[str]:
    bits = BITS_PER_BYTE.of(run)
    if bits is not None and bits >= run.baselines.get("xz", math.inf):
        yield "The model predicts held-out text no better than the compressor xz. Train it longer, or on more text."
    constant = run.baselines.get("commonest_answer")
    is_common = constant and round(constant * run.final["chats_answered"]) >= FEWEST_CONSTANT_MATCHES
    if is_common and run.final["exact_match"] <= constant:
        yield "The model answers no more chats exactly than always giving the commonest answer would."


def _of_rewarded(run: Run, stage: str) -> Iterator[str]:
    title = run.title(stage)
    manifest = run.manifests[stage]
    if manifest["best_step"] == 0:
        yield f"{title} never beat step 0 in held-out reward, so its model is the one that it started from."
    equal = statistics.fmean(record["equal_groups"] for record in run.records[stage])
    if equal >= NEARLY_ALL_EQUAL:
        yield f"{title}: {equal:.0%} of the groups had one reward for all their answers, and so taught nothing."
    # That held-out prompts are not trained on is as it should be.
    unfit = {reason: count for reason, count in manifest["dropped"].items() if reason != HELD_OUT_ELSEWHERE}
    if dropped := ", ".join(f"{count:,} {reason}" for reason, count in unfit.items()):
        yield f"{title} left out problems: {dropped}."


def _run_warnings(run: Run) -> Iterator[str]:
    for stage, manifest in run.manifests.items():
        if "best_val_reward" in manifest:
            yield from _of_rewarded(run, stage)
            continue
        title = run.title(stage)
        if manifest["best_step"] == 0:
            yield f"{title} never beat step 0 in validation loss, so its model is the one that it started from."
        elif run.records[stage][-1]["val_loss"] > manifest["best_val_loss"] + OVERFIT:
            yield (
                f"{title} overfitted: validation loss rose after step {manifest['best_step']:,}, whose weights "
                "were kept. More data or a shorter run would help."
            )
        if steps := harmful_spikes(run.records[stage]):
            more = f" and {len(steps) - 1} more times" if len(steps) > 1 else ""
            yield (
                f"{title}: the loss spiked at step {steps[0]:,}{more}, and the validation loss rose with it. "
                f"A lower {stage}.lr may be better."
            )
    for source, counts in run.sources.items():
        if (lost := sum(counts["dropped"].values())) > MANY_DROPPED * counts["read"]:
            reason = max(counts["dropped"], key=counts["dropped"].get)
            yield f"{lost:,} of {counts['read']:,} records were dropped from {source}, mostly as: {reason}."
        for part, count in counts.get("left_out", {}).items():
            yield f"The model's chat template leaves out {part} in {count:,} records of {source}."
    for stage in run.tuned:
        for caveat in caveats.of_tuning(stage, run.scores[stage], has_init=run.has_init):
            yield f"{run.title(stage)}: {caveat}"
    yield from no_better_than_baselines(run)
    yield from caveats.of_benchmarks(run.final)
    yield from _against_chance(run.final.get("tasks", {}))


def _scored_chats(run: Run) -> tuple[Any, ...]:
    """Equal where the chat loss is over the same tokens, whatever the runs were trained on."""
    (job,) = (run.jobs[key] for key in run.keys("chats"))
    chats = job["files"].get("val.pt") or job["outputs"]["val.jsonl"]
    return chats, run.keys("tokenizer", "fetch_tokenizer"), run.final.get("chat_tokens")


def _comparison_warnings(ranking: Ranking) -> Iterator[str]:
    runs = ranking.runs
    gaps = {}
    for what, amounts in (("bytes of text", list(map(bytes_seen, runs))), ("FLOPs", list(map(flops, runs)))):
        known = [amount for amount in amounts if amount]
        if known and (ratio := max(known) / min(known)) > UNEQUAL_BUDGET:
            gaps[what] = f"{ratio:.1f} times in {what}"
    if gaps:
        meaning = "is no ranking at equal cost" if "FLOPs" in gaps else "ranks at equal FLOPs, not on equal text"
        yield f"The budgets differ by up to {' and '.join(gaps.values())}, so this {meaning}."
    if len({(run.final.get("seq_len"), run.final.get("bytes")) for run in runs if "seq_len" in run.final}) > 1:
        yield "The runs were not scored on the same text in the same windows, so their bits per byte don't compare."
    if len({run.final["reward_id"] for run in runs if "reward_id" in run.final}) > 1:
        yield "The runs have other rewards or limits on their answers, so their rewards don't compare."
    if ranking.measure == CHAT_LOSS and len(set(map(_scored_chats, runs))) > 1:
        yield "The runs differ in their held-out chats or their tokens, so their chat losses don't compare."


def warnings(runs: Sequence[Run], ranking: Ranking) -> list[str]:
    """One that several runs share is given once."""
    whose: dict[str, list[str]] = {}
    for run in ranking.runs:
        for warning in _run_warnings(run):
            whose.setdefault(warning, []).append(run.name)
    own = [text if len(names) == len(ranking.runs) else f"{', '.join(names)}: {text}" for text, names in whose.items()]
    failures = [f"{run.name} {run.failure}" for run in runs if run.failure]
    return [*failures, *_comparison_warnings(ranking), *own]
