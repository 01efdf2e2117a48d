"""The engine behind LocalDDP and attach: hooks, readiness, launch order and finish."""
