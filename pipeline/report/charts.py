"""Charts as inline SVG."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

TRAINING, VALIDATION = "#8fb0d4", "#c2452d"
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "snakelm",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def loss_curve(records: Sequence[dict[str, Any]]) -> Markup:
    """Holds only numbers and our own words, so it is safe to mark as HTML."""
    with mpl.rc_context(STYLE):
        figure = Figure(figsize=(5.2, 3.2), layout="constrained")
        axes = figure.subplots()
        shown = records[:: max(1, len(records) // 1000)]
        validated = [record for record in records if "val_loss" in record]
        axes.plot([r["tokens"] for r in shown], [r["loss"] for r in shown], color=TRAINING, label="training")
        axes.plot(
            [r["tokens"] for r in validated],
            [r["val_loss"] for r in validated],
            "o-",
            color=VALIDATION,
            ms=4,
            label="validation",
        )
        later = [record["loss"] for record in records[len(records) // 20 + 1 :]] + [
            r["val_loss"] for r in validated[1:]
        ]
        if len(later) > 4:  # The first steps would flatten the rest.
            margin = 0.1 * (max(later) - min(later)) + 1e-3
            axes.set_ylim(min(later) - margin, max(later) + 3 * margin)
        axes.set(xlabel="tokens", ylabel="loss (nats per token)")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(axis="y", color="#eeeeee")
        axes.legend(frameon=False)
        buffer = io.StringIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
    svg = buffer.getvalue()
    return Markup(svg[svg.index("<svg") :])
