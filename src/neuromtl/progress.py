"""Progress of long work as plain lines, which suit a log file."""

import sys
from math import inf
from time import monotonic

#: Work that ends before the first interval prints nothing. The interval doubles after each line, up to the maximum.
FIRST_INTERVAL_SECONDS = 30.0
MAX_INTERVAL_SECONDS = 600.0
#: The rate is measured from this long after the first call. Earlier time includes set-up, such as computing features,
#: and earlier progress includes the checkpoints that a resumed run skips.
WARMUP_SECONDS = 2.0
#: The first steps are no guide to the rest, so the time left needs this much progress, or ``MAX_INTERVAL_SECONDS``.
MIN_MEASURED_FRACTION = 0.01


class ProgressPrinter:
    """A callback that takes the completed fraction, and occasionally prints it to stderr with the time left."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.start_time = monotonic()
        self.warmup_end_time = inf
        self.baseline_time = self.start_time
        self.baseline_fraction = 0.0
        self.interval = FIRST_INTERVAL_SECONDS
        self.next_line_time = self.start_time + self.interval

    def __call__(self, fraction: float) -> None:
        current_time = monotonic()
        self.warmup_end_time = min(self.warmup_end_time, current_time + WARMUP_SECONDS)
        if current_time < self.warmup_end_time:
            self.baseline_time = current_time
            self.baseline_fraction = fraction
        if current_time < self.next_line_time or not self.baseline_fraction < fraction < 1:
            return
        self.interval = min(2 * self.interval, MAX_INTERVAL_SECONDS)
        self.next_line_time = current_time + self.interval
        line = f"{self.label}: {fraction:.1%} after {format_duration(current_time - self.start_time)}"
        measured_fraction = fraction - self.baseline_fraction
        measured_seconds = current_time - self.baseline_time
        if measured_fraction >= MIN_MEASURED_FRACTION or measured_seconds >= MAX_INTERVAL_SECONDS:
            line += f", about {format_duration((1 - fraction) * measured_seconds / measured_fraction)} left"
        print(f"{line}.", file=sys.stderr, flush=True)


def format_duration(seconds: float) -> str:
    """Return ``seconds`` rounded to the largest unit of which it is at least 2, such as ``3 hours``."""
    for unit, unit_seconds in (("days", 86_400), ("hours", 3_600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.0f} {unit}"
    return f"{seconds:.0f} s"
