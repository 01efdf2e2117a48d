"""Names the rank that died, froze or lags, on every other rank."""

from gradslab.health.monitor import Monitor
from gradslab.health.rendezvous import fresh_store
from gradslab.health.start import monitor_for, start_monitor

__all__ = ["Monitor", "fresh_store", "monitor_for", "start_monitor"]
