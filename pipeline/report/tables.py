"""Every table of the report, for the page and the CSV files alike."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from pipeline.config.measures import Estimate, estimate, prompt_format
from pipeline.report.earlier import EarlierRuns
from pipeline.report.findings import bytes_seen, flops
from pipeline.report.ranking import BITS_PER_BYTE, Ranking
from pipeline.report.runs import Run
from pipeline.report.scaling import ScalingFit
from pipeline.store.jobs import Ref
from pipeline.store.runs import StoredRun, run_id

SCORES = {
    "bits_per_byte": "Bits per byte",
    "chat_loss": "Chat loss",
    "exact_match": "Exact match",
    "token_f1": "Token F1",
    "answers_ended": "Answers that end",
    "preference_accuracy": "Preference accuracy",
    "chosen_likelier": "Chosen is likelier",
    "reward": "Reward",
}
ERROR, COUNT, TOTAL = " (standard error)", " (count)", " (whole set)"
"""The ends of the names of a score's further columns. The page shows them in the score's own cell."""
RANKED_SCORES = ("chat_loss", "exact_match", "preference_accuracy", "reward")
BASELINES = {
    "untrained": ("Untrained", "bits_per_byte"),
    "xz": ("The compressor xz", "bits_per_byte"),
    "commonest_answer": ("Always the commonest answer", "exact_match"),
}
"""Each one's label, and the score that it stands beside."""
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def table(rows: Iterable[Mapping[str, Any]] | pd.DataFrame) -> pd.DataFrame:
    """Without empty columns. Its cells are Python's values and None, so that a count beside a gap stays whole."""
    frame = rows.astype(object) if isinstance(rows, pd.DataFrame) else pd.DataFrame(list(rows), dtype=object)
    frame = frame.dropna(axis="columns", how="all")
    return frame.where(frame.notna(), None)


def _as_text(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    risky = isinstance(value, str) and (value.startswith(FORMULA_STARTS) or value.lstrip().startswith(FORMULA_STARTS))
    return f"'{value}" if risky else value


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    is_text = frame.map(lambda value: isinstance(value, str))
    safe = frame.mask(is_text, frame.map(_as_text)).rename(columns=_as_text)
    safe.to_csv(path, index=False, lineterminator="\r\n", errors="backslashreplace")


def _setting(value: Any) -> Any:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _columns(label: str, found: Estimate | None) -> dict[str, Any]:
    values = (found.value, found.error, found.count, found.total) if found else (None,) * 4
    return {label + end: value for end, value in zip(("", ERROR, COUNT, TOTAL), values, strict=True)}


def _score_columns(scores: Mapping[str, Any], labels: Mapping[str, str]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for key, label in labels.items():
        row |= _columns(label, estimate(scores, key) if key in scores else None)
    return row


def _reasons(counts: dict[str, int]) -> str | None:
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.items()) or None


def sharing(runs: Sequence[Run], *stages: str) -> list[tuple[str | None, Run]]:
    """One run for each set that shares these stages, and the set's names unless it is all of them."""
    sets: dict[tuple[str, ...], list[Run]] = {}
    for run in runs:
        sets.setdefault(run.keys(*stages), []).append(run)
    return [(", ".join(run.name for run in own) if len(sets) > 1 else None, own[0]) for own in sets.values()]


def _ranked(runs: Sequence[Run], ranking: Ranking) -> Iterable[dict[str, Any]]:
    def settings(run: Run) -> dict[str, Any]:
        return {key: _setting(value) for key, value in run.settings.items()}

    for place, group in enumerate(ranking.groups, 1):
        for run in group.runs:
            row = {"Rank": place, "Run": run.name}
            row |= _columns(ranking.measure.label.capitalize(), ranking.measure.estimate(run))
            row |= {"Mean of seeds": group.mean if len(group.runs) > 1 else None, "Spread of seeds": group.spread}
            if bits := BITS_PER_BYTE.estimate(run):
                row |= _columns("Bits per byte", bits)
            row |= _score_columns(run.final, {key: SCORES[key] for key in RANKED_SCORES})
            seen, seconds = bytes_seen(run), sum(manifest["seconds"] for manifest in run.manifests.values())
            row |= {"Parameters": run.first["parameters"], "Bytes seen": seen and round(seen), "FLOPs": flops(run)}
            yield row | {"Seconds": round(seconds)} | settings(run)
    for run in (run for run in runs if run.failure):
        yield {
            "Run": run.name,
            "Status": "failed" if (run.failure or "").startswith("failed") else "unfinished",
        } | settings(run)


def _scores(runs: Sequence[Run]) -> Iterable[dict[str, Any]]:
    for run in runs:
        for model, scores in run.scores.items():
            labels = SCORES | {key: key.capitalize() for key in scores if re.fullmatch(r"pass@\d+", key)}
            if "note" in scores:
                labels["loss"] = "Nats per token"
            row = {"Run": run.name if len(runs) > 1 else None, "Model": run.title(model)}
            row |= _score_columns(scores, labels)
            for name, value in scores.get("rewards", {}).items():
                error = scores.get("rewards_standard_error", {}).get(name)
                row |= _columns(f"Reward: {name}", replace(estimate(scores, "reward"), value=value, error=error))
            yield row


def _baselines(run: Run) -> Iterable[dict[str, Any]]:
    for key, (label, score) in BASELINES.items():
        if key in run.baselines:
            yield {"Model": label, SCORES[score]: run.baselines[key]}


def beside_baselines(scores: pd.DataFrame, run: Run) -> pd.DataFrame:
    rows = [*_baselines(run), *({str(key): value for key, value in row.items()} for row in scores.to_dict("records"))]
    return table(rows)[scores.columns]


def _state(run: StoredRun) -> str:
    planned = f", of {run.planned_steps:,} steps" if run.planned_steps else ""
    return "finished" if run.finished else f"unfinished{planned}"


def _listed(history: EarlierRuns) -> Iterable[dict[str, Any]]:
    labels = {"loss": "Loss", **SCORES}
    for one in (history.this, *history.earlier):
        run = one.run
        steps_key = f"{run.job.stage}.steps"
        settings = [f"{key}: {_setting(value)}" for key, value in one.settings.items() if key != steps_key]
        unlike = [labels[key] for key in one.figures if not history.compares(one, key)]
        row = {"Id": run.id, "Loss": one.figures["loss"].value if "loss" in one.figures else None}
        for key, label in SCORES.items():
            row |= _columns(label, one.figures[key].estimate if key in one.figures else None)
        yield row | {
            "Steps": run.steps,
            "Parameters": run.parameters,
            "State": "this run" if one is history.this else _state(run),
            "Date": f"{run.date:%Y-%m-%d %H:%M}",
            "Differs in": ", ".join(settings) or None,
            "Not comparable": ", ".join(unlike) or None,
        }


def history_table(history: EarlierRuns) -> pd.DataFrame:
    return table(_listed(history))


def _forgetting(runs: Sequence[Run]) -> Iterable[dict[str, Any]]:
    for run in runs:
        for model, scores in run.scores.items():
            if own := scores.get("forgetting"):
                row = {"Run": run.name if len(runs) > 1 else None, "Model": run.title(model)}
                row["Compared with"] = run.title(own["since"])
                row |= _score_columns(run.scores[own["since"]], {"loss": "Loss before"})
                row |= _score_columns(scores, {"loss": "Loss after"})
                yield row | {"Rise in %": 100 * own["rise"]}


def _benchmarks(runs: Sequence[Run]) -> pd.DataFrame:
    labels = {"metric": "Metric", "score": "Score", "stderr": "Standard error", "chance": "Chance", "items": "Items"}
    labels |= {"all_items": "Of all", "format": "Asked as", "shots": "Shots"}
    labels |= {"unended": "Not ended", "cut": "Cut", "past_trained": "Past trained length"}
    rows = [
        {"Run": run.name if len(runs) > 1 else None, "Model": run.title(model), "Task": task, **own}
        | {"format": prompt_format(own)}
        for run in runs
        for model, scores in run.scores.items()
        for task, own in scores.get("tasks", {}).items()
    ]
    return pd.DataFrame(rows, columns=["Run", "Model", "Task", *labels], dtype=object).rename(columns=labels)


def _sources(runs: Sequence[Run]) -> pd.DataFrame:
    rows = []
    for names, run in sharing(runs, "clean", "chats", "preferences", "problems"):
        for source, counts in run.sources.items():
            row = {"Runs": names, "Source": source, "Records": counts["records"], "Read": counts["read"]}
            row |= {"Kept": counts["read"] - sum(counts["dropped"].values()), "Dropped": _reasons(counts["dropped"])}
            rows.append(row | {"Files skipped": _reasons(counts.get("skipped_files", {}))})
    frame = pd.DataFrame(rows, dtype=object)
    if frame.empty:
        return frame
    # Runs with other tokenizers mostly have the same counts.
    frame = frame.drop_duplicates(list(frame.columns.drop("Runs")))
    return frame.assign(Runs=frame["Runs"].where(frame.duplicated("Source")))


def _texts(runs: Sequence[Run]) -> Iterable[dict[str, Any]]:
    for names, run in sharing(runs, "tokenizer", "fetch_tokenizer", "tokens"):
        data, sizes = run.counts.get("data", {}), run.bytes_per_token
        row = {
            "Runs": names,
            "Training documents": data.get("train_documents"),
            "Training bytes": data.get("train_bytes"),
        }
        row |= {"Held-out documents": data.get("validation_documents"), "Held-out bytes": data.get("validation_bytes")}
        row |= {"Ids": run.counts["tokenizer"]["vocab_size"], "Tokens": run.counts.get("tokens", {}).get("tokens")}
        yield row | {"Bytes per token": sizes.get("train"), "Bytes per held-out token": sizes.get("val")}


def _packing(runs: Sequence[Run]) -> Iterable[dict[str, Any]]:
    for names, run in sharing(runs, "chats"):
        if chats := run.counts.get("chats"):
            row = {"Runs": names, "Chats": chats["train_chats"], "Held out": chats["validation_chats"]}
            row |= {"Cut at a turn": chats["cut"], "Rows": chats["rows"], "Row length": chats["seq_len"]}
            yield row | {
                "Longer rows": chats.get("long_rows") or None,
                "Share filled": chats["tokens"] / chats.get("positions", chats["rows"] * chats["seq_len"]),
                "Trained tokens": chats["trained_tokens"],
            }


def _job_row(job: Mapping[str, Any], run: str | None) -> dict[str, Any]:
    usage = job["usage"]
    row = {"Stage": job["stage"], "Run": None, "Jobs": 1}
    row["Seconds"] = max(usage.get("seconds", 0), job.get("seconds", 0))  # A resumed job's attempts add up.
    row["Peak MB"] = round(job.get("peak_memory_bytes", usage.get("peak_memory_bytes", 0)) / 1e6)
    if "best_step" not in job:
        return row
    device = f"{job['device']}, {job['precision']}" + ", compiled" * job["compiled"]
    device += f", {job['processes']} processes" if job["processes"] > 1 else ""
    row |= {"Run": run, "Steps": job["steps"], "Tokens": job["tokens"], "Epochs": float(job["epochs"])}
    return row | {"FLOPs": job["flops"], "Device": device, "Id": run_id(Ref(job["stage"], job["key"]))}


def _stages(runs: Sequence[Run]) -> pd.DataFrame:
    """Shared jobs count once, and the data stages' shards are summed."""
    owners = {key: run.name if len(runs) > 1 else None for run in reversed(runs) for key in run.jobs}
    jobs = {key: job for run in runs for key, job in run.jobs.items()}
    rows = [_job_row(jobs[key], owners[key]) for key in sorted(jobs, key=lambda key: jobs[key]["position"])]
    frame = pd.DataFrame(rows, dtype=object)
    joined = dict.fromkeys(frame.columns[2:], "first") | {"Jobs": "sum", "Seconds": "sum", "Peak MB": "max"}
    stages = frame.groupby(["Stage", "Run"], sort=False, dropna=False, as_index=False).agg(joined)
    return stages.assign(Seconds=stages["Seconds"].map(math.ceil))


def _scaling(fitted: ScalingFit, budgets: Sequence[float]) -> Iterable[dict[str, Any]]:
    for budget in budgets or [factor * max(point.flops for point in fitted.points) for factor in (1, 3, 10)]:
        advice = fitted.advice(budget)
        names = {"Parameters": "parameters", "At least": "low", "At most": "high", "Tokens": "tokens"}
        sizes = {column: round(float(f"{advice[key]:.2g}")) for column, key in names.items()}
        yield {"FLOPs": budget, **sizes, "Expected bits per byte": advice["loss"]}


def family_tables(run: Run) -> dict[str, pd.DataFrame]:
    """What the last model's family has to show, and what generation did."""
    tables = {
        heading: table({"": label} | row for label, row in rows.items())
        for heading, rows in run.final.get("diagnostics", {}).items()
    }
    generation = {key.replace("_", " ").capitalize(): value for key, value in run.final.get("generation", {}).items()}
    if "Draft acceptance" in generation or len(generation) > 2:
        tables["Generation, per sample"] = table([generation])
    return tables


def _diagnostics(runs: Sequence[Run]) -> pd.DataFrame:
    """All those tables as one, with a row for each cell."""
    cells = [
        frame.assign(Run=run.name, Table=heading, Row=frame.get(""))
        .drop(columns="", errors="ignore")
        .melt(["Run", "Table", "Row"], var_name="Column", value_name="Value", ignore_index=False)
        .sort_index(kind="stable")
        for run in runs
        for heading, frame in family_tables(run).items()
    ]
    return pd.concat(cells, ignore_index=True).dropna(subset="Value") if cells else pd.DataFrame()


def all_tables(
    runs: Sequence[Run],
    ranking: Ranking,
    fitted: ScalingFit | None,
    budgets: Sequence[float],
    histories: Mapping[str, EarlierRuns],
) -> dict[str, pd.DataFrame]:
    """By the name of each one's CSV file."""
    done = ranking.runs
    return {
        "runs": table(_ranked(runs, ranking)),
        "scores": table(_scores(done)),
        "baselines": table({"Run": run.name} | row for run in done for row in _baselines(run)),
        "earlier": table(row for history in histories.values() for row in _listed(history)),
        "forgetting": table(_forgetting(done)),
        "benchmarks": table(_benchmarks(done)),
        "scaling": table(_scaling(fitted, budgets) if fitted else []),
        "sources": table(_sources(done)),
        "text": table(_texts(done)),
        "packing": table(_packing(done)),
        "stages": table(_stages(done)),
        "diagnostics": table(_diagnostics(done)),
    }
