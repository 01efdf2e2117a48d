"""Draws docs/host.svg from the JSON of one or more runs of `gradslab bench host host-heavy --json FILE`."""

import argparse
import json
import statistics
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

PANELS = {"host": "Small batches: 128 tokens a rank", "host-heavy": "Large batches: 2,048 tokens a rank"}
LABELS = {
    "sharded": "gradslab, DistributedOptimizer",
    "local": "gradslab, stock optimizer",
    "baseline": "tuned torch DDP",
    "zero": "ZeroRedundancyOptimizer",
    **{f"deepspeed-{stage}": f"DeepSpeed, ZeRO {stage}" for stage in range(3)},
    "fsdp2": "FSDP2",
}


def speeds(runs, name):
    """Each run's, or those of a single run's rounds."""
    rows = [run["contenders"][run["baseline"] if name == "baseline" else name] for run in runs]
    if len(runs) > 1:
        return [row["ratio"] for row in rows]
    baseline = runs[0]["contenders"][runs[0]["baseline"]]
    return [theirs / ours for theirs, ours in zip(baseline["seconds"], rows[0]["seconds"], strict=True)]


def draw(axes, runs):
    for name, label in LABELS.items():
        if name in ("baseline", *runs[0]["contenders"]):
            ratios = speeds(runs, name)
            ratio, low, high = statistics.median(ratios), min(ratios), max(ratios)
            colour = "#0072b2" if label.startswith("gradslab") else "#999999"
            axes.barh(label, ratio, xerr=[[ratio - low], [high - ratio]], color=colour)
            axes.text(high + 0.03, label, f"{ratio:.2f}", va="center")
    axes.set_title(PANELS[runs[0]["workload"]], fontsize=10)
    axes.set_xlim(0, 1.7)
    axes.spines[["top", "right"]].set_visible(False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    results = [run for file in parser.parse_args().files for run in json.loads(file.read_text())]
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharey=True)
    for axes, workload in zip(panels, PANELS, strict=True):
        draw(axes, [run for run in results if run["workload"] == workload])
    panels[0].invert_yaxis()
    figure.supxlabel(
        "Speed against tuned torch DDP: median and range (27M parameters, 2 CPU ranks)", fontsize=10
    )
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(Path(__file__).parents[1] / "docs/host.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
