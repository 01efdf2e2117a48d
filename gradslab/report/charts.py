"""The charts, as inline SVG. No text from a run enters them; the page's legend names the runs."""

import io
import math

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from gradslab.report.runs import Record, Run, number, table

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_MEMORY_KINDS = ("weights", "gradients", "optimizer", "activations")
_MOST_POINTS = 600


def colour(position: int) -> str:
    return COLOURS[position % len(COLOURS)]


def _axes(x_label: str, y_label: str = "", size: tuple[float, float] = (5.2, 3.0)) -> Axes:
    axes = Figure(figsize=size, layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    return axes


def _svg(axes: Axes) -> str:
    text = io.StringIO()
    with rc_context({"svg.fonttype": "none"}):
        axes.figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))  # type: ignore[union-attr]
    return text.getvalue()[text.getvalue().index("<svg") :]


def _thinned(xs: list[float], ys: list[float]) -> tuple[list[float], list[float]]:
    """Means over equal stretches, so that a long run stays a small page."""
    if len(xs) <= _MOST_POINTS:
        return xs, ys
    stretches = np.array_split(np.array([xs, ys]).T, _MOST_POINTS)
    finite = [stretch[np.isfinite(stretch[:, 1])] for stretch in stretches]
    means = np.array([each.mean(axis=0) if len(each) else (math.nan, math.nan) for each in finite])
    return means[:, 0].tolist(), means[:, 1].tolist()


def curves(runs: list[Run], key: str, label: str) -> str:
    axes = _axes("iteration", label)
    for position, run in enumerate(runs):
        xs, ys = _thinned(*run.series("train", key))
        axes.plot(xs, ys, color=colour(position), linewidth=1.2, marker="." if len(xs) < 30 else "")
        if key == "loss":
            axes.plot(*run.series("valid", key), "o", color=colour(position), markerfacecolor="white")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    if key != "loss":
        axes.set_ylim(bottom=0)
    if key == "tokens_per_s":
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    return _svg(axes)


def memory(runs: list[Run]) -> str:
    axes, width = _axes("", "estimated bytes a rank"), 0.8 / len(runs)
    kinds = _MEMORY_KINDS + ("DiLoCo",) * any("DiLoCo" in table(run.header, "memory") for run in runs)
    for position, run in enumerate(runs):
        sizes = [number(table(run.header, "memory"), kind) for kind in kinds]
        places = np.arange(len(sizes)) - 0.4 + (position + 0.5) * width
        axes.bar(places, np.nan_to_num(sizes), width, color=colour(position))
    axes.set_xticks(range(len(kinds)), kinds)
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    return _svg(axes)


def timeline(step: Record, position: int) -> str | None:
    buckets = step.get("buckets")
    if not isinstance(buckets, list) or not buckets:
        return None
    axes = _axes("ms since backward began", size=(10.4, min(1.5 + 0.22 * len(buckets), 6)))
    backward = number(step, "backward_ms")
    axes.barh(0, backward, color="#888888", label="backward")
    axes.barh(0, number(step, "exposed_ms"), left=backward, color="#c0392b", label="waiting: not hidden")
    ready, sent, done = (
        np.array([number(b, key) for b in buckets]) for key in ("ready_ms", "sent_ms", "done_ms")
    )
    rows = np.arange(1, len(buckets) + 1)
    axes.barh(rows, sent - ready, left=ready, color="#cccccc", label="ready, waiting its turn")
    axes.barh(rows, done - sent, left=sent, color=colour(position), label="in flight")
    shown = rows[:: math.ceil(len(rows) / 20)]
    labels = [f"bucket {row - 1}, {number(buckets[row - 1], 'bytes') / 2**20:.1f} MiB" for row in shown]
    axes.set_yticks([0, *shown], ["backward", *labels])
    axes.invert_yaxis()
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False)
    return _svg(axes)
