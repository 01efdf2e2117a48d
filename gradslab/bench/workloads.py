"""What is measured. No torch here, so that `gradslab bench --help` is quick."""

from dataclasses import dataclass, replace

PEERS = ("torch-25", "torch-4", "zero", "fsdp2", *(f"deepspeed-{stage}" for stage in range(4)))
RESHARDING = ("fsdp2-reshard", "deepspeed-3-reshard")
"""The peers at their smallest. Without the suffix they are at their fastest."""
OURS = ("local", "sharded")
STRATEGIES = ("optim_grads", "optim_grads_params")
FULLY_SHARDED = (*STRATEGIES, *(f"{strategy}-ring" for strategy in STRATEGIES))
TUNED = ("torch-25", "torch-4")
"""Tuned torch DDP is the faster of these."""
COMPILED = ("torch-compiled", "torch-compiled-blocks")
"""The same under torch.compile: whole, with 25 MiB buckets, and block by block, with 4 MiB."""


@dataclass(frozen=True)
class Workload:
    summary: str
    contenders: tuple[str, ...]
    kind: str = "training"
    sequences: int = 1
    """In a micro-batch."""
    micro_batches: int = 1
    layers: int = 6
    width: int = 512
    link: bool = False
    one_rank: bool = False
    apart: bool = False
    """Each contender gets its own processes, and so all the memory."""
    # Only the trainer's workloads can change the rest.
    length: int = 128
    vocabulary: int = 8192
    bf16: bool = False
    lr: float = 3e-4


_TO_LOSS = Workload(
    "seconds to a validation loss over the link, for a 0.5M-parameter GPT on bytes",
    ("torch-4", "torch-powersgd-16", "torch-post-local-40", "diloco-int8-25-1-0-0.5"),
    kind="to-loss",
    sequences=4,
    layers=2,
    width=128,
    link=True,
    lr=3e-3,
)
WORKLOADS = {
    "host": Workload(
        "27M-parameter GPT, 128 tokens a rank",
        ("compute", "lone", *PEERS, *RESHARDING, *OURS, *FULLY_SHARDED),
    ),
    "host-heavy": Workload(
        "4 micro-batches of 512 tokens",
        ("lone", *PEERS, *RESHARDING, *OURS, *FULLY_SHARDED),
        sequences=4,
        micro_batches=4,
    ),
    "link": Workload(
        "512 tokens, hosts joined by a shaped link",
        (
            *("lone", *TUNED, "fsdp2", "deepspeed-3", *RESHARDING),
            *(*OURS, "sharded-overlap", *STRATEGIES, "optim_grads-overlap"),
        ),
        sequences=4,
        link=True,
    ),
    "link-bound": Workload(
        "128 tokens over the same link",
        (
            "lone",
            *TUNED,
            "torch-fp16",
            "torch-powersgd",
            *OURS,
            "sharded-overlap",
            "local-bf16",
            "local-fp16",
            "local-int8",
            "sharded-int8",
            "diloco-int8",
        ),
        link=True,
    ),
    "to-loss": _TO_LOSS,
    "to-loss-settings": replace(
        _TO_LOSS,
        summary="the same, to find each method's best setting",
        contenders=(
            *("local-int8", *(f"torch-powersgd-{rank}" for rank in (4, 8, 16))),
            *(f"torch-post-local-{period}" for period in (20, 40, 80)),
            *(f"diloco-int8-{settings}" for settings in ("25", "5-1-0", "10-1-0-0.5", "25-1-0-0.5")),
        ),
    ),
    "muon": Workload(
        "host, with fp32 Muon on the blocks' matrices",
        ("torch-muon", "zero-muon", "sharded-muon", "optim_grads_params-ring-muon"),
    ),
    "large": Workload("ten times the parameters of host", ("torch-25", "sharded"), layers=20, width=1024),
    "tiny": Workload("5,000 tiny tensors", ("lone", *TUNED, *OURS), layers=2500, width=16),
    "step": Workload(
        "98M-parameter GPT, 4,096 tokens, fp32, beside plain PyTorch",
        ("lone", *OURS),
        sequences=32,
        layers=12,
        width=768,
        one_rank=True,
    ),
    "step-bf16": Workload(
        "the same in bf16",
        ("lone-autocast", "lone-bf16", "sharded-autocast", "sharded-bf16"),
        sequences=32,
        layers=12,
        width=768,
        one_rank=True,
    ),
    "trainer": Workload(
        "the trainer on a 27M-parameter Llama, 512 tokens a rank, beside plain PyTorch",
        (*TUNED, *COMPILED, "trainer", "trainer-compiled"),
        kind="trainer",
        sequences=2,
        length=256,
    ),
    "trainer-1.3b": Workload(
        "the same on a 1.3B Llama in bf16, 4 micro-batches of 8,192 tokens, for a GPU of 48 GB or more",
        (*COMPILED, "trainer", "trainer-compiled"),
        kind="trainer",
        sequences=4,
        micro_batches=4,
        layers=24,
        width=2048,
        apart=True,
        length=2048,
        vocabulary=32000,
        bf16=True,
        lr=1e-5,  # with no warm-up, a usual rate would let rounding drive the contenders' losses apart
    ),
    "memory": Workload(
        "memory on host",
        (
            *("torch-25", "zero", "deepspeed-2", *RESHARDING),
            *(*OURS, "sharded-private", "sharded-bf16-private", *FULLY_SHARDED),
        ),
        kind="memory",
        apart=True,
    ),
    "all-reduce": Workload(
        "fp32 all-reduce from 4 KiB to 256 MiB", ("copy", "gloo", "ring", "shm"), kind="all-reduce"
    ),
}
DEFAULT_WORKLOADS = ("host", "host-heavy", "memory", "all-reduce", "link", "link-bound")


@dataclass(frozen=True)
class Job:
    """What the ranks of one launch are told."""

    workload: str
    contenders: list[str]
    device: str
    rounds: int
    steps: int
    output: str
    interface: str | None = None
    small: bool = False

    @property
    def sizes(self) -> Workload:
        workload = WORKLOADS[self.workload]
        return (
            replace(workload, layers=2, width=min(workload.width, 64), sequences=1, length=128)
            if self.small
            else workload
        )
