"""Lightning: `Trainer(strategy=GradslabStrategy())`, the same for Fabric, or `strategy="gradslab"`.

Lightning has no entry point for strategies, so it is this import that makes the names known.
"""

from typing import Any

from gradslab.integrations.lightning import hosts
from gradslab.integrations.lightning.fabric import FabricSide
from gradslab.integrations.lightning.trainer import TrainerSide

_classes = hosts.build_classes(TrainerSide, FabricSide)
GradslabStrategy: Any = _classes["GradslabStrategy"]
globals().update(_classes)  # the spawn method pickles a strategy, by its class's name
