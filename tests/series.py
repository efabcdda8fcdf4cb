"""Simulated cohorts built from time series, so that the series views are available."""

import numpy as np
from scipy.signal import lfilter

from neuromtl import Cohort
from neuromtl.data.simulated import Simulated

TASKS = [{"name": "case", "column": "case"}, {"column": "age"}]


def simulate_scans(subjects=80, seed=0, regions=14, **keys):
    """Return series whose regions differ in amplitude and autocorrelation, and the subject table."""
    source = Simulated(subjects=subjects, regions=regions, volumes=80, seed=seed, **{"effect": 2.5, **keys})
    series = source.series() * np.linspace(1, 4, regions)
    series[..., ::2] = lfilter([1], [1, -0.3], series[..., ::2], axis=1)
    return series, source.table()


def create_series_cohort(subjects=80, seed=0, form=lambda series: series, simulated=None, **keys):
    series, table = simulate_scans(subjects, seed, **simulated or {})
    keys = keys if "target" in keys else {"tasks": TASKS, **keys}
    return Cohort.from_arrays([form(scan) for scan in series], table, site="site", **keys)


def compute_correlations(series):
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.corrcoef(series.T)
