"""Settings that every process of a test inherits. There are often more of them than cores."""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
if hasattr(os, "SCHED_BATCH"):
    # A thread that is woken then leaves the core to the one that woke it, which saves many switches.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
