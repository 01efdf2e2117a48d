"""Lays the report out. Every text that comes from a run is escaped."""

import math
from html import escape

from gradslab.report import charts
from gradslab.report.advice import advise
from gradslab.report.runs import Run, number

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>gradslab report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: white; max-width: 1100px;
       margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h2 { margin-top: 1.5em; border-bottom: 1px solid #ddd }
h3 { margin-bottom: .3em }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .35em .7em; border-bottom: 1px solid #e5e5e5 }
thead th, .figures { overflow-wrap: normal }
svg { width: 100%; height: auto }
code { background: #f1f1f1; padding: .1em .35em; border-radius: 3px }
small { color: #666; font-weight: normal }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)); gap: 0 2em }
</style>
<h1>gradslab report</h1>
"""
_COLUMNS = ("Run", "Iterations", "Set-up", "Loss", "Validation", "ms a step", "Tokens/s", "MFU", "Peak MiB")


def _figure(value: float, form: str) -> str:
    return "-" if math.isnan(value) else format(value, form)


def _title(run: Run, position: int) -> str:
    return f'<span style="color: {charts.colour(position)}">&#9632;</span> {escape(run.name)}'


def _row(run: Run, position: int) -> str:
    last, settings, header = run.last("train"), run.settings, run.header
    state = "ended" if run.last("end") else "running, or killed"
    state += f"; {run.unreadable_lines} unreadable line(s) left out" * bool(run.unreadable_lines)
    way = [
        settings.get("ddp_impl"),
        settings.get("collective") != "none" and settings.get("collective"),
        settings.get("diloco") and "DiLoCo",
        settings.get("sharded") and "sharded",
        settings.get("dtype"),
    ]
    setup = f"{header.get('ranks')} rank(s) on {header.get('device')}: "
    setup += ", ".join(str(part) for part in way if part)
    figures = [
        _figure(number(last, "loss"), ".4f"),
        _figure(number(run.last("valid"), "loss"), ".4f"),
        _figure(run.typical("train", "step_ms"), ",.1f"),
        _figure(run.typical("train", "tokens_per_s"), ",.0f"),
        _figure(run.typical("train", "mfu"), ".1%"),
        _figure(number(run.last("end"), "peak_memory") / 2**20, ",.0f"),
    ]
    progress = (
        f"{_figure(number(last, 'iteration'), ',.0f')} of {_figure(number(header, 'train_iters'), ',.0f')}"
    )
    return (
        f"<tr><th>{_title(run, position)}<br><small>{escape(str(run.folder))}</small></th>"
        f'<td class="figures">{progress}<br><small>{state}</small></td><td>{escape(setup)}</td>'
        + "".join(f'<td class="figures">{figure}</td>' for figure in figures)
    )


def _details(run: Run, position: int) -> str:
    step = run.typical_buckets()
    items = "".join(f"<li><code>{escape(a.flag)}</code>: {escape(a.reason)}.</li>" for a in advise(run))
    parts = [f"<h2>{_title(run, position)}</h2><h3>Most likely to speed it up</h3>"]
    parts.append(f"<ul>{items}</ul>" if items else "<p>No flag stands out.</p>")
    if (picture := charts.timeline(step, position)) is None:
        parts.append(
            "<p>No buckets were recorded: that takes <code>--DDP-impl local</code> and a log line.</p>"
        )
    else:
        iteration = number(step, "iteration")
        cold = iteration - 1 in run.starts
        which = "a first step, and not typical: log a later one" if cold else "the median of the logged steps"
        title = f"Buckets against backward <small>(iteration {_figure(iteration, ',.0f')}, {which})</small>"
        parts += [f"<h3>{title}</h3>", picture]
        if not math.isnan(rank := number(step, "waited_for")):
            parts.append(
                f"<p>Rank {rank:.0f} finished last, {number(step, 'waited_ms'):.1f} ms after the first.</p>"
            )
    return "\n".join(parts)


def render(runs: list[Run]) -> str:
    pictures = {
        "Loss <small>(circles: validation)</small>": charts.curves(runs, "loss", "loss"),
        "Learning rate": charts.curves(runs, "lr", "rate"),
        "Throughput": charts.curves(runs, "tokens_per_s", "tokens a second"),
        "Memory by kind": charts.memory(runs),
    }
    return "\n".join(
        [
            _HEAD,
            "<table><thead><tr>" + "".join(f"<th>{column}</th>" for column in _COLUMNS) + "</thead>",
            *(_row(run, position) for position, run in enumerate(runs)),
            "</table><p><small>Times are medians. MFU is model FLOPs utilisation; where the peak is not"
            ' known it takes <code>--peak-tflops</code>.</small></p><div class="charts">',
            *(f"<section><h3>{title}</h3>{picture}</section>" for title, picture in pictures.items()),
            "</div>",
            *(_details(run, position) for position, run in enumerate(runs)),
            "</html>\n",
        ]
    )
