"""Prints the scale model's seconds a step, with the exposed communication: predictions, not measurements.

The model is in bf16 with fp32 gradients, on 8 accelerators a host. Its optimizer is sharded except with int8.
"""

from gradslab import predict_step

PARAMETERS, TOKENS, MICRO_BATCHES, FLOPS = 1_300_000_000, 8192, 4, 150e12
FORWARD_S = 2 * PARAMETERS * TOKENS / FLOPS
LINKS = ((10, None), (10, "int8"), (25, None), (100, None))


def cell(hosts, gbit, compression):
    sharded = compression is None
    step = predict_step(
        PARAMETERS,
        4,
        FORWARD_S,
        2 * FORWARD_S,
        0.03,
        hosts,
        8,
        gbit,
        0.05,
        sharded,
        compression,
        MICRO_BATCHES,
        weight_bytes_per_parameter=2,
        edge_share=0.08,
        accelerator=True,
    )
    return f"{step.step_s:.2f} ({step.exposed_s:.2f})"


print("| Ranks |", " | ".join(f"{gbit} Gbit/s{f', {codec}' * bool(codec)}" for gbit, codec in LINKS), "|")
print("|---" * (len(LINKS) + 1) + "|")
for hosts in (1, 2, 8, 32, 128):
    print(f"| {8 * hosts:,} |", " | ".join(cell(hosts, *link) for link in LINKS), "|")
