"""Paired tests between runs, for ``evaluate.py compare=`` and for the end of a sweep."""

from pathlib import Path

from rich.console import Console

from neuromtl.components import Settings
from neuromtl.report.comparison import print_comparison, record_runs
from neuromtl.report.page import write_report
from neuromtl.study.assessment.comparison import compare_runs


class CompareKeys(Settings):
    compare: list[str]
    metric: str | None
    against_first: bool


def compare(keys: CompareKeys, out: object, console: Console, report: bool = True) -> None:
    runs = [Path(path).expanduser() for path in keys.compare]
    comparison = compare_runs(
        runs,
        None if out is None else Path(str(out)).expanduser(),
        metric=keys.metric,
        against_first=keys.against_first,
        config=keys.model_dump(),
    )
    record_runs(comparison, runs)
    if report:
        write_report(comparison)
    print_comparison(comparison, console)
