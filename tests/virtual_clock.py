"""Ops whose cost a test states, so that no verdict depends on how busy the machine is."""

from rooftune.measure import timer


class _Clock:
    now = 0.0

    def perf_counter(self):
        return self.now


_clock = _Clock()


def spend(seconds):
    """Make the timer of this process see that much time pass, and no other."""
    timer.time = _clock
    _clock.now += seconds
