"""The loggers that the ``logger`` key selects, and ``JobLog``, which passes a run's progress and results to one."""

from neuromtl.tracking.base import Logger
from neuromtl.tracking.job import JobLog
from neuromtl.tracking.public import SweepJob

__all__ = ["JobLog", "Logger", "SweepJob"]
