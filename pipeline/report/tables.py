"""Every table of the report, for the page and the CSV files alike."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from pipeline.config.data_roles import ROLE_STAGES
from pipeline.config.metrics import ANSWERS, PERCENT, Metric
from pipeline.config.scores import Score, StoredScores, prompt_format, read_scores, shown_scores
from pipeline.engine.planning.run_table import VALIDATION_LOSS
from pipeline.report.earlier import EarlierRuns
from pipeline.report.predictions import SHARES
from pipeline.report.ranking import Ranking
from pipeline.report.runs import Run
from pipeline.report.scaling import ScalingFit
from pipeline.store.jobs import Ref
from pipeline.store.runs import StoredRun, run_id
from pipeline.store.spreadsheets import csv_text

ERROR = " (standard error)"
COUNT = " (count)"
TOTAL = " (whole set)"
"""These three end the headings of a score's further columns. The page shows their values in the score's own cell."""
SEED_MEAN = "Mean of seeds"
SEED_SPREAD = "Spread of seeds"


def table(rows: Iterable[Mapping[str, Any]] | pd.DataFrame) -> pd.DataFrame:
    """A table without its empty columns. Its cells are Python objects, so a gap doesn't turn counts into floats."""
    frame = rows.astype(object) if isinstance(rows, pd.DataFrame) else pd.DataFrame(list(rows), dtype=object)
    frame = frame.dropna(axis="columns", how="all")
    return frame.where(frame.notna(), None)


def _as_text(value: Any) -> Any:
    return csv_text(value) if isinstance(value, str) else value


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    is_text = frame.map(lambda value: isinstance(value, str))
    safe = frame.mask(is_text, frame.map(_as_text)).rename(columns=_as_text)
    safe.to_csv(path, index=False, lineterminator="\r\n", errors="backslashreplace")


def _setting(value: Any) -> Any:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _columns(score: Score, heading: str | None = None) -> dict[str, Any]:
    heading = heading or score.metric.heading
    return {
        heading: score.value,
        heading + ERROR: score.standard_error,
        heading + COUNT: score.count,
        heading + TOTAL: score.total,
    }


def _score_columns(scores: Iterable[Score]) -> dict[str, Any]:
    return {heading: value for score in scores for heading, value in _columns(score).items()}


def column_metrics(ranking: Ranking) -> dict[str, Metric]:
    """By heading, the metric whose format each column of scores has."""
    scores = (score for run in ranking.runs for stored in run.scores.values() for score in shown_scores(stored))
    metrics = {metric.heading: metric for metric in (VALIDATION_LOSS, *(score.metric for score in scores))}
    metrics |= dict.fromkeys(SHARES, Metric("share", "share", ANSWERS, None, format=PERCENT))
    return metrics | dict.fromkeys((SEED_MEAN, SEED_SPREAD), ranking.metric)


def _reasons(counts: dict[str, int]) -> str | None:
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.items()) or None


def _distinct(runs: Sequence[Run], *stages: str) -> list[tuple[str | None, Run]]:
    """One run from each set of runs that share these stages' jobs, with the set's names if there are several sets."""
    sets: dict[tuple[str, ...], list[Run]] = {}
    for run in runs:
        sets.setdefault(run.keys(*stages), []).append(run)
    return [(", ".join(run.name for run in own) if len(sets) > 1 else None, own[0]) for own in sets.values()]


def ranked_rows(runs: Sequence[Run], ranking: Ranking) -> Iterable[dict[str, Any]]:
    def settings(run: Run) -> dict[str, Any]:
        return {key: _setting(value) for key, value in run.settings.items()}

    for place, group in enumerate(ranking.groups, 1):
        for run, score in zip(group.runs, group.scores, strict=True):
            yield {
                "Rank": place,
                "Run": run.name,
                **_columns(score),
                SEED_MEAN: group.mean if len(group.runs) > 1 else None,
                SEED_SPREAD: group.spread,
                **_score_columns(other for other in run.headline_scores if other.metric != score.metric),
                "Parameters": run.first["parameters"],
                "Bytes seen": run.bytes_seen and round(run.bytes_seen),
                "FLOPs": run.flops,
                "Seconds": round(sum(manifest["seconds"] for manifest in run.manifests.values())),
                **settings(run),
            }
    for run in runs:
        if run.failure:
            status = "failed" if run.failure.startswith("failed") else "unfinished"
            yield {"Run": run.name, "Status": status, **settings(run)}


def _models(runs: Sequence[Run]) -> Iterator[tuple[dict[str, Any], Run, StoredScores]]:
    """Each scored model of each run: the first cells of its rows, the run, and its stored scores."""
    for run in runs:
        for model, stored in run.scores.items():
            yield {"Run": run.name if len(runs) > 1 else None, "Model": run.title(model)}, run, stored


def _scores(runs: Sequence[Run]) -> Iterable[dict[str, Any]]:
    return (row | _score_columns(shown_scores(stored)) for row, _, stored in _models(runs))


def _baselines(run: Run) -> Iterable[dict[str, Any]]:
    for score in shown_scores(run.final):
        for baseline, value in score.baselines.items():
            yield {"Model": baseline.heading, score.metric.heading: value}


def beside_baselines(scores: pd.DataFrame, run: Run) -> pd.DataFrame:
    """The table of scores as the page shows it, below a row for each baseline of this run."""
    rows = [*_baselines(run), *({str(key): value for key, value in row.items()} for row in scores.to_dict("records"))]
    return table(rows)[scores.columns]


def _state(run: StoredRun) -> str:
    planned = f", of {run.planned_steps:,} steps" if run.planned_steps else ""
    return "finished" if run.finished else f"unfinished{planned}"


def _listed(history: EarlierRuns) -> Iterable[dict[str, Any]]:
    for listed in (history.this, *history.earlier):
        run = listed.run
        steps_key = f"{run.job.stage}.steps"
        settings = [f"{key}: {_setting(value)}" for key, value in listed.settings.items() if key != steps_key]
        yield {
            "Id": run.id,
            **_score_columns(listed.scores.values()),
            "Steps": run.steps,
            "Parameters": run.parameters,
            "State": "this run" if listed is history.this else _state(run),
            "Date": f"{run.date:%Y-%m-%d %H:%M}",
            "Differs in": ", ".join(settings) or None,
            "Not comparable": ", ".join(score.metric.heading for score in history.not_comparable(listed)) or None,
        }


def history_table(history: EarlierRuns) -> pd.DataFrame:
    return table(_listed(history))


def _forgetting(runs: Sequence[Run]) -> Iterable[dict[str, Any]]:
    for row, run, stored in _models(runs):
        if forgetting := stored.get("forgetting"):
            yield row | {
                "Compared with": run.title(forgetting["since"]),
                **_columns(read_scores(run.scores[forgetting["since"]])["loss"], "Loss before"),
                **_columns(read_scores(stored)["loss"], "Loss after"),
                "Rise in %": 100 * forgetting["rise"],
            }


def _benchmarks(runs: Sequence[Run]) -> Iterable[dict[str, Any]]:
    for row, _, stored in _models(runs):
        for name, task in stored.get("tasks", {}).items():
            yield row | {
                "Task": name,
                "Metric": task["metric"],
                "Score": task["score"],
                "Standard error": task["stderr"],
                "Chance": task["chance"],
                "Items": task["items"],
                "Total items": task.get("all_items"),
                "Prompt format": prompt_format(task),
                "Shots": task.get("shots"),
                "Not ended": task.get("unended"),
                "Cut": task.get("cut"),
                "Past trained length": task.get("past_trained"),
            }


def _sources(runs: Sequence[Run]) -> pd.DataFrame:
    rows = []
    for names, run in _distinct(runs, *ROLE_STAGES):
        for source, counts in run.sources.items():
            row = {"Runs": names, "Source": source, "Records": counts["records"], "Read": counts["read"]}
            row |= {"Kept": counts["read"] - sum(counts["dropped"].values()), "Dropped": _reasons(counts["dropped"])}
            row["Passages cut"] = counts.get("cut_passages")
            rows.append(row | {"Files skipped": _reasons(counts.get("skipped_files", {}))})
    frame = pd.DataFrame(rows, dtype=object)
    if frame.empty:
        return frame
    # Runs with other tokenizers mostly have the same counts.
    frame = frame.drop_duplicates(list(frame.columns.drop("Runs")))
    return frame.assign(Runs=frame["Runs"].where(frame.duplicated("Source")))


def _texts(runs: Sequence[Run]) -> Iterable[dict[str, Any]]:
    for names, run in _distinct(runs, "tokenizer", "fetch_tokenizer", "tokens"):
        data, sizes = run.counts.get("data", {}), run.bytes_per_token
        row = {
            "Runs": names,
            "Training documents": data.get("train_documents"),
            "Training bytes": data.get("train_bytes"),
        }
        row |= {"Held-out documents": data.get("validation_documents"), "Held-out bytes": data.get("validation_bytes")}
        row |= {
            "Vocabulary": run.counts["tokenizer"]["vocab_size"],
            "Tokens": run.counts.get("tokens", {}).get("tokens"),
        }
        yield row | {"Bytes per token": sizes.get("train"), "Bytes per held-out token": sizes.get("val")}


def _packing(runs: Sequence[Run]) -> Iterable[dict[str, Any]]:
    for names, run in _distinct(runs, "chats"):
        if chats := run.counts.get("chats"):
            row = {"Runs": names, "Chats": chats["train_chats"], "Held out": chats["validation_chats"]}
            row |= {"Truncated": chats["cut"], "Rows": chats["rows"], "Row length": chats["seq_len"]}
            yield row | {
                "Extra-long rows": chats.get("long_rows") or None,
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
    """The diagnostics of the last model's family, and statistics of its generation, by heading."""
    tables = {
        heading: table({"": label} | row for label, row in rows.items())
        for heading, rows in run.final.get("diagnostics", {}).items()
    }
    generation = {key.replace("_", " ").capitalize(): value for key, value in run.final.get("generation", {}).items()}
    if "Draft acceptance" in generation or len(generation) > 2:
        tables["Generation, per sample"] = table([generation])
    return tables


def _diagnostics(runs: Sequence[Run]) -> pd.DataFrame:
    """All the `family_tables` as one table, with a row for each of their cells."""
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
    """The tables, by the names of their CSV files."""
    done = ranking.runs
    return {
        "runs": table(ranked_rows(runs, ranking)),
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
