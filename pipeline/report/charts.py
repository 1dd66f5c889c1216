"""Charts as inline SVG. They hold only numbers and our own words, so they are safe to mark as HTML."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter

from pipeline.config.training_stages import is_chat_stage
from pipeline.report.earlier import EarlierRuns
from pipeline.report.ranking import SeedGroup
from pipeline.report.runs import Run
from pipeline.report.scaling import ScalingFit

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b4c9a", "#8c6d31", "#222222")
OTHERS = "#b8c0c8"
MAX_POINTS = 400
MAX_TICK_INTERVALS = 5
LARGE = (5.2, 3.2)
SMALL = (3.0, 2.3)
MARGINS = (0.9, 0.5, 0.2, 0.22)
"""Left, bottom, right and top, in inches. Matplotlib's automatic layout would more than double a report's time."""
STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "snakelm", "font.size": 10}
STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "axes.formatter.limits": (-4, 6)}
REWARD_PANELS = {
    "val_reward": "held-out reward, greedy",
    "reward": "training reward, sampled",
    "answer_tokens": "tokens per answer",
    "entropy": "entropy per token",
    "equal_groups": "zero-variance groups",
    "kl": "KL divergence",
}
Records = Sequence[dict[str, Any]]


def colour(place: int) -> str:
    return COLOURS[place] if place < len(COLOURS) else OTHERS


@contextmanager
def _chart(drawn: list[Markup], x: str, y: str, size: tuple[float, float]) -> Iterator[Any]:
    """Gives the axes to draw on, and afterwards appends the chart to `drawn`."""
    with mpl.rc_context(STYLE):
        figure = Figure(figsize=size)
        width, height = size
        left, bottom, right, top = MARGINS
        axes = figure.add_axes((left / width, bottom / height, 1 - (left + right) / width, 1 - (bottom + top) / height))
        axes.locator_params(nbins=MAX_TICK_INTERVALS)
        axes.locator_params("x", integer=x != "seconds")
        yield axes
        axes.set(xlabel=x, ylabel=y)
        for axis in (axes.xaxis, axes.yaxis):
            if axis.get_view_interval()[1] > 1000:
                axis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(axis="y", color="#eeeeee")
        buffer = io.StringIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
    svg = buffer.getvalue()
    drawn.append(Markup(svg[svg.index("<svg") :].replace("<svg", f'<svg role="img" aria-label="{y} against {x}"', 1)))


def _line(axes: Any, records: Records, x: str, y: str, scale: float = 1, **style: Any) -> list[float]:
    shown = records[:: math.ceil(len(records) / MAX_POINTS) or 1]
    axes.plot([record[x] for record in shown], values := [scale * record[y] for record in shown], **style)
    return values


def _zoom(axes: Any, later: Sequence[float], lines: int) -> None:
    """Fits the y axis to the values after step 0. The loss at step 0 is so high that it would flatten the curve."""
    if len(later) > 2 * lines:
        margin = 0.1 * (max(later) - min(later)) + 1e-3
        axes.set_ylim(min(later) - margin, max(later) + 2 * margin)


def _validated(records: Records) -> Records:
    return [record for record in records if "val_loss" in record]


def _reward_charts(lines: Sequence[tuple[str, Records]]) -> tuple[list[Markup], list[Markup]]:
    main: list[Markup] = []
    small: list[Markup] = []
    for key, label in REWARD_PANELS.items():
        if any(key in records[-1] for _, records in lines):
            is_main = key.endswith("reward")
            with _chart(main if is_main else small, "step", label, LARGE if is_main else SMALL) as axes:
                for line_colour, records in lines:
                    style = {"marker": "o", "ms": 3} if key == "val_reward" else {"lw": 1.1}
                    _line(
                        axes, [record for record in records if key in record], "step", key, color=line_colour, **style
                    )
                if not is_main:
                    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    return main, small


def stage_charts(groups: Sequence[SeedGroup], stage: str) -> tuple[list[Markup], list[Markup]]:
    """The validation curves, and the smaller ones. A job that runs share is drawn once, in the best run's colour."""
    shown: dict[tuple[str, ...], tuple[str, Run]] = {}
    for place, group in enumerate(groups):
        for run in group.runs:
            if stage in run.records:
                shown.setdefault(run.keys(stage), (colour(place), run))
    lines = list(reversed(shown.values()))  # The best is drawn last, on top.
    if "val_reward" in lines[0][1].records[stage][0]:
        return _reward_charts([(line_colour, run.records[stage]) for line_colour, run in lines])
    in_bits = not is_chat_stage(stage) and all("val" in run.bytes_per_token for _, run in lines)
    unit = "validation bits per byte" if in_bits else "validation loss"
    main: list[Markup] = []
    small: list[Markup] = []
    for x in ("tokens", "seconds"):
        with _chart(main, x, unit, LARGE) as axes:
            later = []
            for line_colour, run in lines:
                scale = 1 / math.log(2) / run.bytes_per_token["val"] if in_bits else 1
                values = _line(
                    axes, _validated(run.records[stage]), x, "val_loss", scale, color=line_colour, marker="o", ms=3
                )
                later += values[1:]
            if not is_chat_stage(stage):
                _zoom(axes, later, len(lines))
    panels = {
        "loss": "training loss",
        "lr": "learning rate",
        "grad_norm": "gradient norm",
        "tokens_per_second": "tokens per second",
    }
    for key, label in (panels | {"val_accuracy": "preference accuracy"}).items():
        if key in lines[0][1].records[stage][-1]:
            with _chart(small, "step", label, SMALL) as axes:
                for line_colour, run in lines:
                    records = [r for r in run.records[stage] if key in r and (r["step"] or key == "val_accuracy")]
                    _line(axes, records, "step", key, color=line_colour, lw=1.1, marker="." * (len(records) < 3))
                if key != "loss":
                    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    return main, small


def history_chart(history: EarlierRuns) -> Markup | None:
    """The validation curves of this run, and of the earlier ones with the same validation data and objective."""
    others = [
        one.run
        for one in history.earlier
        if one.run.loss is not None and one.validation_id == history.this.validation_id
    ]
    if history.this.run.loss is None or not others:
        return None
    drawn: list[Markup] = []
    with _chart(drawn, "tokens", "validation loss", LARGE) as axes:
        later = []
        for place, run in enumerate([history.this.run, *others]):
            style: dict[str, Any] = {"label": run.id, "lw": 1.1} if place else {"label": "this run", "zorder": 3}
            style |= {"color": colour(place), "marker": "o", "ms": 2.5, "ls": "-" if run.finished else "--"}
            later += _line(axes, _validated(run.records), "tokens", "val_loss", **style)[1:]
        if not is_chat_stage(history.this.run.job.stage):
            _zoom(axes, later, len(others) + 1)
        axes.legend(frameon=False, fontsize=8)
    return drawn[0]


def scaling_chart(fitted: ScalingFit) -> Markup:
    drawn: list[Markup] = []
    with _chart(drawn, "tokens", "bits per byte", (5.6, 3.4)) as axes:
        budgets = [point.tokens for point in fitted.points]
        tokens = np.geomspace(min(budgets) / 1.2, max(budgets) * 2, 30)
        for place, size in enumerate(sorted({point.parameters for point in fitted.points})):
            own = [point for point in fitted.points if point.parameters == size]
            axes.plot([point.tokens for point in own], [point.loss for point in own], "o", color=colour(place), ms=4)
            axes.plot(
                tokens, fitted.law(size, tokens), color=colour(place), lw=1.1, label=f"{size / 1e6:.2g}M parameters"
            )
            band = np.quantile([law(size, tokens) for law in fitted.resampled], [0.05, 0.95], axis=0)
            axes.fill_between(tokens, *band, color=colour(place), alpha=0.15, lw=0)
        axes.set_xscale("log")
        ticks = sorted({float(f"{budget:.2g}") for budget in budgets})
        axes.set_xticks(ticks[:: math.ceil(len(ticks) / 6)])
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.legend(frameon=False)
    return drawn[0]
