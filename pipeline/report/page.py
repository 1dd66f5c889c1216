"""Writes the report. Autoescaping keeps the text of users and models text."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from pipeline.config.outputs import ReportSettings
from pipeline.errors import UserError
from pipeline.report import charts, earlier, findings, scaling, tables
from pipeline.report.provenance import provenance
from pipeline.report.ranking import rank
from pipeline.report.runs import Run

PAGE = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")


def shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.1e}" if abs(value) >= 1e7 else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3f}"
    return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def _scaling(points: Sequence[scaling.Point]) -> tuple[scaling.ScalingFit | None, str | None]:
    """The fit, or why there is none. Runs of one size or one budget were not meant for one."""
    if len({point.parameters for point in points}) < 2 or len({point.tokens for point in points}) < 2:
        return None, None
    try:
        return scaling.fit(points), None
    except UserError as error:
        return None, str(error)


def shortened(text: str, most: int) -> str:
    """It keeps the end too, where a prompt has its question."""
    return text if len(text) <= most else f"{text[: most // 3]} […] {text[-2 * most // 3 :]}"


def write_report(
    folder: Path, runs: Sequence[Run], settings: ReportSettings, config: Mapping[str, Any], store: Path | None
) -> None:
    """Earlier runs come from the `store`, if one is given."""
    ranking = rank(runs)
    fitted, refusal = _scaling(findings.scaling_points(ranking))
    done = ranking.runs
    histories = earlier.histories(store, done) if store else {}
    found = tables.all_tables(runs, ranking, fitted, settings.budgets, histories)
    positions = {stage: run.jobs[own["key"]]["position"] for run in done for stage, own in run.manifests.items()}
    (folder / "tables").mkdir()
    for name, table in found.items():
        if not table.empty:
            tables.write_csv(table, folder / "tables" / f"{name}.csv")

    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"shown": shown, "shortened": shortened, "stage_title": done[0].title}
    environment.globals |= {"ERROR": tables.ERROR, "COUNT": tables.COUNT, "TOTAL": tables.TOTAL}
    environment.tests["detail"] = lambda column: str(column).endswith((tables.ERROR, tables.COUNT, tables.TOTAL))
    template = environment.from_string(PAGE)
    page = template.render(
        runs=done,
        many=len(runs) > 1,
        verdict=findings.verdict(ranking, len(runs) - len(done)) if len(runs) > 1 else None,
        description=findings.describe(done[0]),
        warnings=findings.warnings(runs, ranking),
        tables=found,
        family_tables=tables.family_tables,
        scores=tables.beside_baselines(found["scores"], done[0]),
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
