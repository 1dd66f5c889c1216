"""What the report says in words: its conclusion and its warnings."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from scipy.special import stdtrit

from pipeline.config.families import FOREIGN_FAMILY
from pipeline.report import caveats
from pipeline.report.ranking import BITS_PER_BYTE, CHAT_LOSS, Ranking
from pipeline.report.runs import Run
from pipeline.report.scaling import Point

OVERFIT, MANY_DROPPED, UNEQUAL_BUDGET = 0.05, 0.2, 1.1
NEARLY_ALL_EQUAL = 0.95
SPIKE_WINDOW = 8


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


def _bits_sentence(run: Run, bits: float) -> str:
    later = " before fine-tuning" if run.stages[-1] != "pretrain" else ""
    sentence = f"It scores {bits:.3f} bits per byte on held-out text{later}"
    if "xz" in run.baselines:
        sentence += (
            f", where xz needs {run.baselines['xz']:.3f} and the untrained model {run.baselines['untrained']:.3f}"
        )
    return f"{sentence}. Fewer is better."


def _answers_sentence(run: Run) -> str:
    sentence = f"It answers {run.final['exact_match']:.0%} of {run.final['chats_answered']} held-out chats exactly"
    if "commonest_answer" in run.baselines:
        sentence += f", where always giving the commonest answer gets {run.baselines['commonest_answer']:.0%}"
    return f"{sentence}."


def _reward_sentence(run: Run) -> str:
    before, after = (run.scores[stage] for stage in run.stages[-2:])
    error = after["reward_standard_error"]
    return (
        f"Reinforcement learning took the reward on {after['problems']:,} held-out problems from "
        f"{before['reward']:.3f} to {after['reward']:.3f}{'' if error is None else f' (standard error {error:.3f})'}."
    )


def describe(run: Run) -> str:
    final = run.final
    sentences = [_model_sentence(run)]
    for stage, manifest in run.manifests.items():
        if start := manifest.get("continued_from"):
            steps = f"step {start['step']:,} of {start['id']} to step {manifest['steps']:,}"
            sentences.append(f"{run.title(stage)} went on from {steps}.")
    if (bits := BITS_PER_BYTE.of(run)) is not None:
        sentences.append(_bits_sentence(run, bits))
    if "note" in final:
        sentences.append(f"Its held-out loss is {final['loss']:.3f}; {final['note']}")
    if "sft" in run.scores:
        before = run.scores[run.stages[run.stages.index("sft") - 1]]
        after = run.scores["sft"]["chat_loss"]
        sentences.append(f"Fine-tuning took the held-out chat loss from {before['chat_loss']:.3f} to {after:.3f}.")
    if "exact_match" in final:
        sentences.append(_answers_sentence(run))
    if "dpo" in run.scores:
        share = final["preference_accuracy"]
        sentences.append(
            f"DPO took the held-out preference accuracy from 50% to {share:.0%}, on {final['pairs']} pairs."
        )
    if "rl" in run.scores:
        sentences.append(_reward_sentence(run))
    if forgetting := final.get("forgetting"):
        sentences.append(
            f"Over all fine-tuning, its loss on general text went from {forgetting['loss_before']:.3f} "
            f"to {forgetting['loss_after']:.3f} ({forgetting['rise']:+.1%})."
        )
    return " ".join(sentences)


def verdict(ranking: Ranking, failed: int) -> str:
    best, *others = ranking.groups
    count = f"{len(ranking.runs) + failed} runs" + (f", of which {failed} gave no result" if failed else "")
    text = f"Of {count}, {best.name} is best, at {best.mean:.3f} {ranking.measure.label}."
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


def no_better_than_baselines(run: Run) -> Iterator[str]:
    bits = BITS_PER_BYTE.of(run)
    if bits is not None and bits >= run.baselines.get("xz", math.inf):
        yield "The model predicts held-out text no better than the compressor xz. Train it longer, or on more text."
    constant = run.baselines.get("commonest_answer")
    if constant and run.final["exact_match"] <= constant:
        yield "The model answers no more chats exactly than always giving the commonest answer would."


def _of_rewarded(run: Run, stage: str) -> Iterator[str]:
    title = run.title(stage)
    manifest = run.manifests[stage]
    if manifest["best_step"] == 0:
        yield f"{title} never beat step 0 in held-out reward, so its model is the one that it started from."
    equal = statistics.fmean(record["equal_groups"] for record in run.records[stage])
    if equal >= NEARLY_ALL_EQUAL:
        yield f"{title}: {equal:.0%} of the groups had one reward for all their answers, and so taught nothing."
    if dropped := ", ".join(f"{count:,} {reason}" for reason, count in manifest["dropped"].items()):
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
        if steps := spikes(run.records[stage]):
            more = f" and {len(steps) - 1} more times" if len(steps) > 1 else ""
            yield f"{title}: the loss spiked at step {steps[0]:,}{more}. A lower {stage}.lr may be better."
    for source, counts in run.sources.items():
        if (lost := sum(counts["dropped"].values())) > MANY_DROPPED * counts["read"]:
            reason = max(counts["dropped"], key=counts["dropped"].get)
            yield f"{lost:,} of {counts['read']:,} records were dropped from {source}, mostly as: {reason}."
        for part, count in counts.get("left_out", {}).items():
            yield f"The model's chat template leaves out {part} in {count:,} records of {source}."
    for stage in run.tuned:
        yield from (f"{run.title(stage)}: {caveat}" for caveat in caveats.of_tuning(stage, run.scores[stage]))
    yield from no_better_than_baselines(run)
    yield from caveats.of_benchmarks(run.final)
    tasks = run.final.get("tasks", {})
    guessed = [
        name
        for name, own in tasks.items()
        if own["chance"] is not None and own["score"] <= own["chance"] + 2 * (own["stderr"] or 0)
    ]
    if guessed:
        yield f"The score is no better than chance on: {', '.join(guessed)}."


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
    if ranking.measure == CHAT_LOSS and len({run.keys("chats") for run in runs}) > 1:
        yield "The runs differ in their chats or their rows, so their chat losses may be over other tokens."


def warnings(runs: Sequence[Run], ranking: Ranking) -> list[str]:
    """One that several runs share is given once."""
    whose: dict[str, list[str]] = {}
    for run in ranking.runs:
        for warning in _run_warnings(run):
            whose.setdefault(warning, []).append(run.name)
    own = [text if len(names) == len(ranking.runs) else f"{', '.join(names)}: {text}" for text, names in whose.items()]
    failures = [f"{run.name} {run.failure}" for run in runs if run.failure]
    return [*failures, *_comparison_warnings(ranking), *own]
