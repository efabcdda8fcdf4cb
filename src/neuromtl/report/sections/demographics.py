"""Tables of the subjects' demographics by class and by site, from ``demographics.tsv``."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from neuromtl.report.blocks import BatchMarker, Block, Note, Table
from neuromtl.report.reading import Run
from neuromtl.report.sections.covariates import build_covariate_tables
from neuromtl.report.sections.populations import compare_training_and_test_sets
from neuromtl.study.outputs.demographics import MIN_SUMMARY_SIZE

MAX_SITES = 60
VARIABLE_LABELS = {"target": "Target", "age": "Age", "sex": "Male", "motion": "Mean FD, mm"}
CLASS_LABELS = {"": "All", "cases": "Cases", "controls": "Controls"}
Row = dict[Any, Any]


def build_demographics_section(run: Run) -> Iterator[Block]:
    tables = run.read_task_tables("demographics.tsv")
    if not tables:
        return
    tests = {}
    continuous_totals = {}
    site_tables = []
    for task, table in tables.items():
        total, *classes = table[table["site"] == ""].to_dict("records")
        variables = _find_observed_variables([total])
        if classes:
            yield _create_class_table(task.name, total, classes, variables)
        else:
            continuous_totals[task.name] = total
        if len(sites := table[table["site"] != ""]):
            site_tables.append(_create_site_table(task.name, sites, variables))
        if classes and variables:
            tests[len(classes) > 2] = (
                "three or more classes by one-way ANOVA and the chi-squared test"
                if len(classes) > 2
                else "two classes by Welch's t-test and Fisher's exact test"
            )
    if continuous_totals:
        totals = list(continuous_totals.values())
        yield Table(["Task", *continuous_totals], _format_rows(totals, _find_observed_variables(totals)))
    yield from build_covariate_tables(run)
    yield from site_tables
    test_note = f" p compares {', and '.join(tests.values())}, uncorrected and ignoring relatives." if tests else ""
    motion = " FD is framewise displacement." if any(table["motion_known"].any() for table in tables.values()) else ""
    yield Note(
        f"Cells are mean (SD) or count (percentage), from demographics.tsv.{motion}{test_note} "
        f"Fewer than {MIN_SUMMARY_SIZE} known values are not summarised."
    )
    yield BatchMarker()
    yield from compare_training_and_test_sets(run.metrics.populations)


def _find_observed_variables(groups: list[Row]) -> list[str]:
    """Return which of target, age, sex and motion any summary row in ``groups`` has, except a target equal to age."""
    variables = [name for name in VARIABLE_LABELS if any(group[f"{name}_known"] for group in groups)]
    is_age = all(_format_cell(group, "age") == _format_cell(group, "target") for group in groups)
    return [name for name in variables if not (name == "target" and is_age)]


def _format_rows(groups: list[Row], variables: list[str]) -> list[list[str]]:
    counts = ["Subjects", *(f"{group['subjects']:,}" for group in groups)]
    return [counts, *([VARIABLE_LABELS[name], *(_format_cell(group, name) for group in groups)] for name in variables)]


def _create_class_table(task: str, total: Row, classes: list[Row], variables: list[str]) -> Table:
    groups = [*classes, total]
    headings = [task, *(CLASS_LABELS.get(group["class"], group["class"]) for group in groups)]
    rows = _format_rows(groups, variables)
    if not variables:
        return Table(headings, rows)
    tests = ["", *(_format_p_value(total, name) for name in variables)]
    return Table([*headings, "p"], [[*row, p] for row, p in zip(rows, tests, strict=True)])


def _create_site_table(task: str, table: pd.DataFrame, variables: list[str]) -> Table:
    sizes = table[table["class"] == ""].set_index("site")["subjects"]
    has_classes = (table["class"] != "").any()
    rows = []
    for site, site_rows in table[table["site"].isin(sizes.nlargest(MAX_SITES).index)].groupby("site"):
        total, *classes = site_rows.to_dict("records")
        for index, group in enumerate(classes or [total]):
            row = {"Site": "" if index else str(site)}
            if has_classes:
                row["Class"] = CLASS_LABELS.get(group["class"], group["class"])
            cells = [*row.values(), f"{group['subjects']:,}"]
            for name in variables:
                cells.append(_format_cell(group, name))
                if has_classes:
                    cells.append("" if index else _format_p_value(total, name))
            rows.append(cells)
    headings = [*row, "Subjects"]
    for name in variables:
        headings += [VARIABLE_LABELS[name], "p"] if has_classes else [VARIABLE_LABELS[name]]
    suffix = f" (the largest {MAX_SITES} of {len(sizes)})" if len(sizes) > MAX_SITES else ""
    return Table(headings, rows, f"{task}: the subjects of each site{suffix}")


def _format_cell(group: Row, name: str) -> str:
    observed_count = group[f"{name}_known"]
    value = group["males" if name == "sex" else f"{name}_mean"]
    if pd.isna(value):
        return "-"
    count_suffix = f", n = {observed_count:,}" if observed_count < group["subjects"] else ""
    if name == "sex":
        return f"{value:,.0f} ({value / observed_count:.0%}){count_suffix}"
    sd = group[f"{name}_sd"]
    format_spec = ".2f" if sd >= 0.01 or name == "motion" else ".3g"
    if sd >= 1 or name == "age":
        format_spec = ",.1f"
    return f"{value:{format_spec}} ({sd:{format_spec}}){count_suffix}"


def _format_p_value(total: Row, name: str) -> str:
    p = total[f"{name}_p"]
    if pd.isna(p):
        return "-"
    return "< 0.001" if p < 0.001 else f"{p:.3f}"
