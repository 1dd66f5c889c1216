"""Writes the report. Jinja escapes all text from users and models, so none of it can become HTML."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined, Template

from pipeline.config.metrics import Metric
from pipeline.config.outputs import ReportSettings
from pipeline.errors import UserError
from pipeline.report import charts, conclusion, earlier, scaling, tables
from pipeline.report.predictions import prediction_rows
from pipeline.report.provenance import provenance
from pipeline.report.ranking import Ranking, rank
from pipeline.report.runs import Run
from pipeline.report.warnings import all_warnings

PAGE = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")


def shown(value: Any, metric: Metric | None = None) -> str:
    """A value as text: in its metric's format, or else with as many digits as suit its size."""
    if value is None:
        return ""
    if metric:
        return metric.formatted(value)
    if isinstance(value, float):
        if abs(value) >= 1e7:
            return f"{value:.1e}"
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _scaling_points(ranking: Ranking) -> list[scaling.Point]:
    """The runs of the commonest family and token files. Of several with one size and one budget, the best counts."""
    if ranking.stage != "pretrain" or ranking.metric.name != "bits_per_byte":
        return []
    series: dict[tuple[Any, ...], dict[tuple[float, float], scaling.Point]] = {}
    for group in ranking.groups:
        run = group.runs[0]
        manifest = run.manifests["pretrain"]
        point = scaling.Point(manifest["parameters"], manifest["tokens"], group.mean, manifest["flops"])
        points = series.setdefault((manifest["resolved"]["model"]["arch"], run.keys("tokens")), {})
        points.setdefault((point.parameters, point.tokens), point)
    return sorted(max(series.values(), key=len).values())


def _scaling(points: Sequence[scaling.Point]) -> tuple[scaling.ScalingFit | None, str | None]:
    """The fit, or why there is none. Runs that all have one size or one budget are no scaling study, so get neither."""
    if len({point.parameters for point in points}) < 2 or len({point.tokens for point in points}) < 2:
        return None, None
    try:
        return scaling.fit(points), None
    except UserError as error:
        return None, str(error)


def shortened(text: str, limit: int) -> str:
    """Cuts out the middle of a long text, since a prompt often ends with its question."""
    return text if len(text) <= limit else f"{text[: limit // 3]} […] {text[-2 * limit // 3 :]}"


@cache
def _template() -> Template:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"shown": shown, "shortened": shortened, "stage_title": Run.title}
    environment.globals |= {"ERROR": tables.ERROR, "COUNT": tables.COUNT, "TOTAL": tables.TOTAL}
    environment.tests["detail"] = lambda column: str(column).endswith((tables.ERROR, tables.COUNT, tables.TOTAL))
    return environment.from_string(PAGE)


def write_report(
    folder: Path, runs: Sequence[Run], settings: ReportSettings, config: Mapping[str, Any], store: Path | None
) -> None:
    """Writes `report.html` and `tables/`. Earlier runs are listed from the `store`, if one is given."""
    ranking = rank(runs)
    fitted, refusal = _scaling(_scaling_points(ranking))
    done = ranking.runs
    histories = earlier.histories(store, done) if store else {}
    found = tables.all_tables(runs, ranking, fitted, settings.budgets, histories)
    rows = prediction_rows(done, include_text=settings.include_text)
    found |= {name: tables.table(own) for name, own in rows.items()}
    positions = {stage: run.jobs[own["key"]]["position"] for run in done for stage, own in run.manifests.items()}
    (folder / "tables").mkdir()
    for name, table in found.items():
        if not table.empty:
            tables.write_csv(table, folder / "tables" / f"{name}.csv")

    page = _template().render(
        runs=done,
        many=len(runs) > 1,
        verdict=conclusion.verdict(ranking, len(runs) - len(done)) if len(runs) > 1 else None,
        description=conclusion.describe(done[0]),
        warnings=all_warnings(runs, ranking),
        tables=found,
        column_metrics=tables.column_metrics(ranking),
        family_tables=tables.family_tables,
        scores=tables.beside_baselines(found["scores"], done[0]),
        breakdown={
            name: tables.table(own)
            for name, own in prediction_rows(done[:1], include_text=settings.include_text).items()
            if name != "predictions"
        },
        histories=histories,
        history_table=tables.history_table,
        history_chart=charts.history_chart,
        groups=ranking.groups,
        colour=charts.colour,
        curves={
            stage: charts.stage_charts(ranking.groups, stage) for stage in sorted(positions, key=positions.__getitem__)
        },
        fit=fitted,
        fit_refusal=refusal,
        fit_chart=fitted and charts.scaling_chart(fitted),
        intervals=fitted and [fitted.interval(lambda law: law.alpha), fitted.interval(lambda law: law.beta)],
        include_text=settings.include_text,
        provenance=provenance(done, config),
    )
    (folder / "report.html").write_text(page, encoding="utf-8", errors="backslashreplace")
