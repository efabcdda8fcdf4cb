"""Tables of the demographics of ``data.covariates``, from ``covariates.tsv``."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from neuromtl.report.blocks import Table
from neuromtl.report.reading import Run

CLASS_LABELS = {"": "All", "cases": "Cases", "controls": "Controls"}
MAX_OPEN_ROWS = 12


def build_covariate_tables(run: Run) -> Iterator[Table]:
    for task, table in run.read_task_tables("covariates.tsv").items():
        rows = [
            [f"{name}: {level}" if level else str(name), *map(_format_cell, classes.to_dict("records"))]
            for (name, level), classes in table.groupby(["covariate", "level"], sort=False)
        ]
        headings = [task.name, *(CLASS_LABELS.get(label, label) for label in table["class"].unique())]
        # With several tasks, only the title tells these tables apart from the tasks' other demographics.
        is_collapsed = len(run.tasks) > 1 or len(rows) > MAX_OPEN_ROWS
        yield Table(headings, rows, f"{task.name}: other covariates" if is_collapsed else "")


def _format_cell(row: dict[Any, Any]) -> str:
    if pd.isna(row["count"]) and pd.isna(row["mean"]):
        return "-"
    suffix = f", n = {row['known']:,}" if row["known"] < row["subjects"] else ""
    if row["level"]:
        return f"{row['count']:,.0f} ({row['count'] / row['known']:.0%}){suffix}"
    format_spec = ",.1f" if row["sd"] >= 1 else ".3g"
    return f"{row['mean']:{format_spec}} ({row['sd']:{format_spec}}){suffix}"
