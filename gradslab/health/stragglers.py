"""When to say that a rank holds the others up, either for long at once or a little in every step."""

from gradslab.health.status import Summary, waited_s

STRAGGLER_SHARE = 0.3
"""A rank is a straggler when another spends this much more of its time waiting."""
REPEAT_S = 300.0


class Stragglers:
    def __init__(self, patience_s: float, window_s: float) -> None:
        self._patience_s = patience_s
        # The ranks' windows end at different times. When all begin to wait more, or less, their shares
        # therefore differ for a window, and for as long as the news travels.
        self._lasts_s = 2 * window_s
        self._suspect: int | None = None
        self._suspect_since = 0.0
        self._quiet_until: dict[int, float] = {}

    def review(self, summary: Summary, now: float) -> str | None:
        """Called at every heartbeat. Returns the warning, if one is due."""
        slow, most = summary.busiest, summary.idlest.waiting_share or 0.0
        uneven = slow.waiting_share is not None and most - slow.waiting_share >= STRAGGLER_SHARE
        if (suspect := slow.rank if uneven else None) != self._suspect:
            self._suspect, self._suspect_since = suspect, now
        if (waited := waited_s(summary)) >= self._patience_s:
            slow, cost = summary.laggard, f"others have waited {waited:.1f} s for it"
        elif uneven and now - self._suspect_since > self._lasts_s:
            cost = f"rank {summary.idlest.rank} spends {most:.0%} of its time waiting"
        else:
            return None
        if now < self._quiet_until.get(slow.rank, now):
            return None
        self._quiet_until[slow.rank] = now + REPEAT_S
        return f"{slow.name()} is a straggler: {cost}. It is {slow.place()}."
