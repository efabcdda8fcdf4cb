"""Score a design on every available target: ``python -m benchmarks.panel DATA_ROOT --features tangent``."""

import argparse
from dataclasses import replace
from pathlib import Path

import pandas as pd
import yaml

from benchmarks import cohorts
from benchmarks.studies import cross_validate
from neuromtl import Cohort, Design, InputError
from neuromtl.errors import InapplicableMethodError
from neuromtl.statistics.estimates import estimate_within_strata
from neuromtl.statistics.scoring import TaskScorer


def compute_scores(cohort: Cohort, design: Design) -> pd.DataFrame:
    """Return each task's AUROC or r, overall and within sites, and with transfer also when it is learned alone."""
    rows = {}
    for name, (shared, alone) in cross_validate(cohort, design).scorers.items():
        row = {"subjects": len(shared.targets), "overall": shared.primary_estimate.value}
        row["within sites"] = score_within_sites(shared)
        if alone is not None:
            row |= {"alone": alone.primary_estimate.value, "alone within sites": score_within_sites(alone)}
            row["gain"] = row["overall"] - row["alone"]
        rows[name] = row
    return pd.DataFrame.from_dict(rows, orient="index")


def score_within_sites(scorer: TaskScorer) -> float:
    return estimate_within_strata(scorer.primary_metric, scorer.sample, [*scorer.sites.values()]).value


def drop_unsupported_tasks(cohort: Cohort, design: Design) -> Cohort:
    """Return ``cohort`` without the tasks that the model refuses. This changes the folds, which balance the tasks."""

    def select_tasks(columns: list[int]) -> Cohort:
        return replace(cohort, tasks=tuple(cohort.tasks[i] for i in columns), targets=cohort.targets[:, columns])

    supported = []
    for column, task in enumerate(cohort.tasks):
        try:
            design.model.check(select_tasks([column]))
        except InapplicableMethodError as error:
            print(f"Without {task.name}: {error}")
        else:
            supported.append(column)
    if not supported:
        raise InputError("the model serves none of its tasks.")
    return select_tasks(supported)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.panel", description=__doc__)
    parser.add_argument("data_root", type=Path, help="holds any of ABIDE_pcp/, ADHD200/ and ds000228/")
    for key in ("features", "model", "trainer"):
        parser.add_argument(f"--{key}", type=yaml.safe_load, help="a name, or keys such as '{name: ridge, alpha: 1}'")
    parser.add_argument("--repeats", type=int, default=3, help="of 10 folds")
    parser.add_argument("--main", action="store_true", help="only the nine main targets")
    options = parser.parse_args(arguments)
    tables = {}
    settings = {key: value for key in ("features", "model", "trainer") if (value := getattr(options, key))}
    design = Design(**settings, cv={"name": "kfold", "repeats": options.repeats}, stability=False)
    for name in cohorts.NAMES:
        tasks = cohorts.MAIN_TASKS[name] if options.main else cohorts.list_all_tasks(name)
        try:
            cohort = drop_unsupported_tasks(cohorts.load_cohort(name, options.data_root, tasks=tasks), design)
        except InputError as error:
            print(f"Without {name}: {error}")
        else:
            tables[name] = compute_scores(cohort, design)
    if not tables:
        parser.error(f"{options.data_root} holds none of the cohorts.")
    table = pd.concat(tables)
    print(table.to_string(float_format="{:.3f}".format))
    print(f"Mean of {len(table)} targets")
    print(table.drop(columns="subjects").mean().to_string(float_format="{:.3f}".format))


if __name__ == "__main__":
    main()
