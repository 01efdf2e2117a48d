"""Names the rank that died, froze or lags, on every other rank."""

from gradslab.health.monitor import Monitor
from gradslab.health.start import monitor_for, start_monitor

__all__ = ["Monitor", "monitor_for", "start_monitor"]
