"""Every table of the report, in one form that serves both the page and the CSV files."""

import csv
import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.report.findings import bytes_seen, flops
from pipeline.report.ranking import BITS_PER_BYTE, Ranking
from pipeline.report.runs import Run
from pipeline.report.scaling import Fit

SCORES = {
    "bits_per_byte": "Bits per byte",
    "chat_loss": "Chat loss",
    "exact_match": "Exact match",
    "token_f1": "Token F1",
    "answers_ended": "Answers that end",
    "preference_accuracy": "Preference accuracy",
    "chosen_likelier": "Chosen is likelier",
}
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


@dataclass(frozen=True)
class Table:
    rows: list[dict[str, Any]]

    @property
    def columns(self) -> list[str]:
        """Without those that are empty."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [name for name in names if any(row.get(name) is not None for row in self.rows)]

    def holds_text(self, column: str) -> bool:
        return any(isinstance(row.get(column), str) for row in self.rows)

    def write(self, path: Path) -> None:
        def cell(value: Any) -> Any:
            """A spreadsheet would run text that starts like a formula."""
            risky = isinstance(value, str) and (
                value.startswith(FORMULA_STARTS) or value.lstrip().startswith(FORMULA_STARTS)
            )
            return f"'{value}" if risky else value

        with path.open("w", encoding="utf-8", newline="") as file:
            lines: list[list[Any]] = [self.columns, *([row.get(name) for name in self.columns] for row in self.rows)]
            csv.writer(file).writerows([cell(value) for value in line] for line in lines)


def _setting(value: Any) -> Any:
    return value if value is None or isinstance(value, str) else json.dumps(value)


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
            row = {"Rank": place, "Run": run.name, ranking.measure.label.capitalize(): ranking.measure.of(run)}
            row |= {"Mean of seeds": group.mean if len(group.runs) > 1 else None, "Spread of seeds": group.spread}
            row |= {"Bits per byte": BITS_PER_BYTE.of(run)} if BITS_PER_BYTE.of(run) else {}
            row |= {SCORES[key]: run.final.get(key) for key in ("chat_loss", "exact_match", "preference_accuracy")}
            seen, seconds = bytes_seen(run), sum(manifest["seconds"] for manifest in run.manifests.values())
            row |= {"Parameters": run.first["parameters"], "Bytes seen": seen and round(seen), "FLOPs": flops(run)}
            yield row | {"Seconds": round(seconds)} | settings(run)
    for run in (run for run in runs if run.failure):
        yield {
            "Run": run.name,
            "Status": "failed" if (run.failure or "").startswith("failed") else "unfinished",
        } | settings(run)


def _per_model(runs: Sequence[Run], rows: Callable[[dict[str, Any]], Iterable[dict[str, Any]]]) -> Table:
    return Table(
        [
            {"Run": run.name if len(runs) > 1 else None, "Model": run.title(model)} | row
            for run in runs
            for model, scores in run.scores.items()
            for row in rows(scores)
        ]
    )


def _tasks(scores: dict[str, Any]) -> Iterable[dict[str, Any]]:
    for name, own in scores.get("tasks", {}).items():
        named = {"Metric": "metric", "Score": "score", "Standard error": "stderr", "Chance": "chance", "Items": "items"}
        yield {"Task": name} | {column: own[key] for column, key in named.items()}


def _sources(runs: Sequence[Run]) -> Iterable[dict[str, Any]]:
    seen: set[str] = set()
    for names, run in sharing(runs, "clean", "chats", "preferences"):
        for source, counts in run.sources.items():
            row = {"Source": source, "Records": counts["records"], "Read": counts["read"]}
            row |= {"Kept": counts["read"] - sum(counts["dropped"].values()), "Dropped": _reasons(counts["dropped"])}
            row |= {"Files skipped": _reasons(counts.get("skipped_files", {}))}
            if str(row) not in seen:  # Runs with other tokenizers mostly have the same counts.
                yield {"Runs": names if any(source in earlier for earlier in seen) else None} | row
                seen.add(str(row))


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
                "Share filled": chats["tokens"] / chats["rows"] / chats["seq_len"],
                "Trained tokens": chats["trained_tokens"],
            }


def _stages(runs: Sequence[Run]) -> Iterable[dict[str, Any]]:
    """Shared jobs count once, and the data stages' shards are summed."""
    rows: dict[tuple[str | None, str], dict[str, Any]] = {}
    owners = {key: run.name for run in reversed(runs) for key in run.jobs}
    jobs = {key: job for run in runs for key, job in run.jobs.items()}
    for key, job in sorted(jobs.items(), key=lambda item: item[1]["position"]):
        trains, usage = "best_step" in job, job["usage"]
        name = owners[key] if trains and len(runs) > 1 else None
        row = rows.setdefault(
            (name, job["stage"]), {"Stage": job["stage"], "Run": name, "Jobs": 0, "Seconds": 0.0, "Peak MB": 0}
        )
        row["Jobs"] += 1
        row["Seconds"] += max(usage.get("seconds", 0), job.get("seconds", 0))  # A resumed job's attempts add up.
        row["Peak MB"] = max(
            row["Peak MB"], round(job.get("peak_memory_bytes", usage.get("peak_memory_bytes", 0)) / 1e6)
        )
        if trains:
            device = f"{job['device']}, {job['precision']}" + ", compiled" * job["compiled"]
            row |= {
                "Steps": job["steps"],
                "Tokens": job["tokens"],
                "Epochs": float(job["epochs"]),
                "FLOPs": job["flops"],
            }
            row["Device"] = device + (f", {job['processes']} processes" if job["processes"] > 1 else "")
    return (row | {"Seconds": math.ceil(row["Seconds"])} for row in rows.values())


def _scaling(fitted: Fit, budgets: Sequence[float]) -> Iterable[dict[str, Any]]:
    for budget in budgets or [factor * max(point.flops for point in fitted.points) for factor in (1, 3, 10)]:
        advice = fitted.advice(budget)
        names = {"Parameters": "parameters", "At least": "low", "At most": "high", "Tokens": "tokens"}
        sizes = {column: round(float(f"{advice[key]:.2g}")) for column, key in names.items()}
        yield {"FLOPs": budget, **sizes, "Expected bits per byte": advice["loss"]}


def family_tables(run: Run) -> dict[str, Table]:
    """What the last model's family has to show, and what generation did."""
    tables = {
        heading: Table([{"": label} | row for label, row in rows.items()])
        for heading, rows in run.final.get("diagnostics", {}).items()
    }
    generation = {key.replace("_", " ").capitalize(): value for key, value in run.final.get("generation", {}).items()}
    return tables | {
        "Generation, per sample": Table([generation] if "Draft acceptance" in generation or len(generation) > 2 else [])
    }


def all_tables(runs: Sequence[Run], ranking: Ranking, fitted: Fit | None, budgets: Sequence[float]) -> dict[str, Table]:
    """By the name of each one's CSV file."""
    done = ranking.runs
    diagnostics = [
        {"Run": run.name, "Table": heading, "Row": row.get(""), "Column": column, "Value": value}
        for run in done
        for heading, table in family_tables(run).items()
        for row in table.rows
        for column, value in row.items()
        if column
    ]
    return {
        "runs": Table(list(_ranked(runs, ranking))),
        "scores": _per_model(done, lambda scores: [{label: scores.get(key) for key, label in SCORES.items()}]),
        "benchmarks": _per_model(done, _tasks),
        "scaling": Table(list(_scaling(fitted, budgets)) if fitted else []),
        "sources": Table(list(_sources(done))),
        "text": Table(list(_texts(done))),
        "packing": Table(list(_packing(done))),
        "stages": Table(list(_stages(done))),
        "diagnostics": Table(diagnostics),
    }
