"""Another tool's held-out predictions, checked against a run's subjects, targets and folds."""

from pathlib import Path

import numpy as np
import pandas as pd

from neuromtl.errors import InputError
from neuromtl.statistics.metrics import DECISION_COLUMN
from neuromtl.study.run_folder import RunFolder

REQUIRED_COLUMNS = ("subject", "fold", "target", "prediction")
#: These columns are also required if the run has several values in them.
KEY_COLUMNS = ("task", "repeat", "class")
#: The relative tolerance of the targets, which a tool may write with fewer digits.
TARGET_TOLERANCE = 1e-4


def read_predictions(path: Path, run: Path, reference: pd.DataFrame) -> pd.DataFrame:
    """Return the predictions in TSV file ``path``; ``InputError`` unless they match ``run``'s ``reference`` rows."""
    table = _read_table(path)
    keys = ["subject", *(key for key in KEY_COLUMNS if key in reference)]
    if "task" in table:
        if unknown_tasks := sorted(set(table["task"].fillna("")) - set(reference["task"])):
            run_tasks = ", ".join(reference["task"].unique())
            raise InputError(f"{path} has the task {unknown_tasks[0]!r}, which {run} lacks. Its tasks are {run_tasks}.")
        reference = reference[reference["task"].isin(table["task"])]
    for key in keys[1:]:
        if key not in table and reference[key].nunique(dropna=False) > 1:
            raise InputError(f"{path} needs a column {key}, since {run} has more than one {key}.")
    keys = [key for key in keys if key in table]

    def reject_rows(rows: pd.DataFrame, problem: str) -> None:
        if len(rows):
            first = ", ".join(f"{key} {rows[key].iloc[0]}" for key in keys if pd.notna(rows[key].iloc[0]))
            others = f", and {len(rows) - 1:,} more" if len(rows) > 1 else ""
            raise InputError(f"{path} {problem}: {first}{others}. Expected the rows of {run}/predictions.tsv.")

    for column in ("target", "prediction", DECISION_COLUMN, "repeat"):
        if column in table:
            numbers = pd.to_numeric(table[column], errors="coerce")
            reject_rows(table[~np.isfinite(numbers)], f"has a {column} that is not a finite number")
            table[column] = numbers
    reject_rows(table[table.duplicated(keys)], "has two rows for one prediction")
    value_columns = [name for name in ("prediction", DECISION_COLUMN) if name in table]
    tool_rows = table[[*keys, "fold", "target", *value_columns]].rename(
        columns=lambda name: name if name in keys else f"tool_{name}"
    )
    rows = reference.merge(tool_rows, "outer", keys, indicator=True)
    reject_rows(rows[rows["_merge"] == "right_only"], f"has subjects that {run} did not test")
    reject_rows(rows[rows["_merge"] == "left_only"], f"lacks subjects that {run} tested")
    is_equal = np.isclose(
        rows["tool_target"], rows["target"], TARGET_TOLERANCE, TARGET_TOLERANCE * rows["target"].std(ddof=0)
    )
    reject_rows(rows[~is_equal], f"has other targets than {run}, in which a case is 1 and a control 0")
    # Each fold is identified by its first subject, so that equal partitions compare equal.
    run_folds, tool_folds = (
        rows.groupby(["task", "repeat", fold], dropna=False)["subject"].transform("min")
        for fold in ("fold", "tool_fold")
    )
    if not run_folds.equals(tool_folds):
        is_renamed = rows["fold"] != rows["tool_fold"]
        mismatch_mask = run_folds != tool_folds if is_renamed.all() else is_renamed
        reject_rows(rows[mismatch_mask], f"has other folds than {run / 'folds.tsv'}")
    # The run's thresholds do not apply to the other tool's predictions.
    columns = [name for name in ("subject", "site", "fold", "target", *KEY_COLUMNS) if name in reference]
    return rows[columns].assign(**{name: rows[f"tool_{name}"] for name in value_columns}).astype({"repeat": int})


def _read_table(path: Path) -> pd.DataFrame:
    try:
        table = pd.concat(
            RunFolder(path.parent).read_table_chunks(path.name, [*REQUIRED_COLUMNS, *KEY_COLUMNS, DECISION_COLUMN]),
            ignore_index=True,
        )
    except (InputError, ValueError):
        raise InputError(f"{path} cannot be read as a table. Save it as tab-separated UTF-8 text.") from None
    if missing := [name for name in REQUIRED_COLUMNS if name not in table]:
        raise InputError(
            f"{path} has no column {missing[0]}. Another tool's predictions need "
            f"{', '.join(REQUIRED_COLUMNS)}, separated by tabs."
        )
    if table.empty:
        raise InputError(f"{path} has no rows under its header; expected a row for each test prediction.")
    return table
