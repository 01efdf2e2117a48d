"""Draws docs/host.svg from the JSON of `gradslab bench host --json FILE`: python benchmarks/chart.py FILE"""

import json
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

LABELS = {
    "compute": "forward and backward alone",
    "lone": "lone replica",
    "sharded": "gradslab, DistributedOptimizer",
    "local": "gradslab, stock optimizer",
    "zero": "ZeroRedundancyOptimizer",
    "fsdp2": "FSDP2",
    **{f"deepspeed-{stage}": f"DeepSpeed, ZeRO {stage}" for stage in range(3)},
}
COLOURS = {"sharded": "#0072b2", "local": "#0072b2", "compute": "#dddddd", "lone": "#dddddd"}

result = next(each for each in json.loads(Path(sys.argv[1]).read_text()) if each["workload"] == "host")
labels = LABELS | {result["baseline"]: "tuned torch DDP"}
ratios = sorted((row["ratio"], name) for name, row in result["contenders"].items() if name in labels)
axes = Figure(figsize=(7, 3.2), layout="constrained").subplots()
bars = axes.barh(
    [labels[name] for _, name in ratios],
    [ratio for ratio, _ in ratios],
    color=[COLOURS.get(name, "#888888") for _, name in ratios],
)
axes.bar_label(bars, fmt="%.2f", padding=3)
axes.set_xlabel("speed against tuned torch DDP (27M parameters, 2 CPU ranks)")
axes.spines[["top", "right"]].set_visible(False)
with rc_context({"svg.fonttype": "none"}):
    axes.figure.savefig(Path(__file__).parents[1] / "docs/host.svg", metadata={"Date": None, "Creator": None})
