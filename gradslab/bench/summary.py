"""Turns raw timings into ratios and tables."""

import math
import statistics
from typing import Any

from gradslab.bench.workloads import COMPILED, TUNED, WORKLOADS

Table = list[list[str]]


def _training(result: dict[str, Any]) -> Table:
    rows = result["contenders"]
    candidates = [name for name in (*TUNED, *COMPILED) if name in rows] or list(rows)[:1]
    result["baseline"] = min(candidates, key=lambda name: statistics.median(rows[name]["seconds"]))
    workload = WORKLOADS[result["workload"]]
    baseline, link, tolerance = rows[result["baseline"]], workload.link, 2e-2 if workload.bf16 else 1e-3
    table = [["", "ms", f"speed against {result['baseline']}", "quartiles", "loss", "agrees"]]
    table[0] += ["MB on the link", "predicted ms"] * link
    for name, row in rows.items():
        ratios = [theirs / ours for theirs, ours in zip(baseline["seconds"], row["seconds"], strict=True)]
        low, _, high = (
            statistics.quantiles(ratios, n=4, method="inclusive") if len(ratios) > 1 else ratios * 3
        )
        row |= {
            "ms": 1e3 * statistics.median(row["seconds"]),
            "ratio": statistics.median(ratios),
            "quartiles": [low, high],
        }
        gaps = (
            abs(ours / theirs - 1) for ours, theirs in zip(row["losses"], baseline["losses"], strict=True)
        )
        row["losses_agree"] = max(gaps) < tolerance if row["exact"] and baseline["exact"] else None
        agrees = {True: "yes", False: "NO", None: ""}[row["losses_agree"]]
        loss = statistics.mean(row["losses"][: len(baseline["losses"])][-10:])
        table.append(
            [name, f"{row['ms']:.1f}", f"{row['ratio']:.2f}", f"{low:.2f}-{high:.2f}", f"{loss:.4f}", agrees]
        )
        if link:
            row["predicted_ms"] = _predict(result, name)
            table[-1] += [
                f"{row['link_bytes'] / 1e6:.1f}",
                f"{row['predicted_ms']:.0f}" if row["predicted_ms"] else "",
            ]
    return table


def _trainer(result: dict[str, Any]) -> Table:
    table, peak = _training(result), result["peak_tflops"]
    table[0] += ["range of ms", "TFLOP/s a rank", "MFU"]
    for line, row in zip(table[1:], result["contenders"].values(), strict=True):
        tflops = result["flops_per_rank"] / row["ms"] / 1e9
        row["mfu"] = peak and tflops / peak
        spread = f"{1e3 * min(row['seconds']):.1f}-{1e3 * max(row['seconds']):.1f}"
        line += [spread, f"{tflops:.3g}", f"{row['mfu']:.1%}" if peak else "-"]
    return table


def _predict(result: dict[str, Any], name: str) -> float | None:
    from gradslab import predict_step

    kind, _, compression = name.removesuffix("-overlap").partition("-")
    if kind not in ("local", "sharded", "diloco") or name == "sharded":  # the model has the gather overlap
        return None
    layout = {"hosts": 2, "ranks_per_host": result["ranks"] // 2, "bandwidth_gbit": result["gbit"]}
    settings: dict[str, Any] = {"sharded": kind == "sharded", "compression": compression or None}
    if kind == "diloco":
        settings["diloco_interval"] = result["contenders"][name]["period"]
    measured = result["calibration"] | {"cpu_s_per_gb": result["calibration"]["cpu_s_per_gb"][compression]}
    return 1e3 * predict_step(result["parameters"], 4, **measured, **layout, **settings).step_s


def _to_loss(result: dict[str, Any]) -> Table:
    rows = result["contenders"]
    first, baseline = next(iter(rows.items()))
    table = [["", f"seconds to {result['target']:g}", "range", "steps", f"speed against {first}"]]
    for name, row in rows.items():
        seconds = [run["seconds"] or math.inf for run in row["runs"]]
        row["seconds"] = middle if (middle := statistics.median(seconds)) < math.inf else None
        steps = statistics.median(run["steps"] or math.inf for run in row["runs"])
        speed = f"{baseline['seconds'] / middle:.2f}" if baseline["seconds"] and row["seconds"] else ""
        figures = [f"{middle:.1f}", f"{min(seconds):.1f}-{max(seconds):.1f}", f"{steps:.0f}", speed]
        table.append([name, *(figures if row["seconds"] else ["not reached", "", "", ""])])
    return table


def _memory(result: dict[str, Any]) -> Table:
    rows = result["contenders"]
    first, baseline = next(iter(rows.items()))
    table = [["", "bytes a parameter, all ranks", f"against {first}", "at the peak", f"against {first}"]]
    for name, row in rows.items():
        table.append([name])
        for key in ("steady_bytes", "peak_bytes"):
            table[-1] += [f"{row[key] / result['parameters']:.1f}", f"{row[key] / baseline[key]:.2f}"]
    return table


def _all_reduce(result: dict[str, Any]) -> Table:
    rows = result["contenders"]
    sizes = [int(size) for size in next(iter(rows.values()))]
    header = ["ms", *(f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB" for size in sizes)]
    return [
        header,
        *([name, *(f"{1e3 * statistics.median(t):.3f}" for t in row.values())] for name, row in rows.items()),
    ]


def summarize(result: dict[str, Any]) -> str:
    """The table. Adds the derived figures to `result`."""
    workload = WORKLOADS[result["workload"]]
    table = {
        "training": _training,
        "trainer": _trainer,
        "to-loss": _to_loss,
        "memory": _memory,
        "all-reduce": _all_reduce,
    }[workload.kind](result)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in table
    ]
    link = f", {result['gbit']:g} Gbit/s" if workload.link else ""
    summary = "a tiny model" if result.get("small") else workload.summary
    ranks = "1 rank" if result["ranks"] == 1 else f"{result['ranks']} ranks"
    title = f"{result['workload']}: {summary} ({ranks}, {result['device']}{link})"
    return "\n".join([title, *lines])
