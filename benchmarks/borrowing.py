"""Measure the gain from a pretrained run on a small cohort: ``python -m benchmarks.borrowing DATA_ROOT``.

The source model is trained on ABIDE without one site. A sample of that site's subjects is the training set, and its
other subjects are the test set. The last row transfers from all of ABIDE to ADHD-200's Peking site, across atlases.
The source model has four targets, and in one column also the auxiliary tasks of ``experiment=pretrain_abide``.
"""

import argparse
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import StratifiedShuffleSplit

from benchmarks import cohorts
from neuromtl import Cohort, Design, load_model, run_study
from neuromtl.configs import read_option
from neuromtl.study.outputs.saved_model import SavedModel

SITES = ("NYU", "UM", "UCLA", "USM")
#: The sites that have each task.
TASK_SITES = {"asd": SITES, "iq": SITES, "VIQ": SITES, "SRS_RAW_TOTAL": ("NYU", "USM")}
AUXILIARY_COLUMNS = read_option("experiment/pretrain_abide")["data"]["auxiliary"]
BASE_SETTINGS = {"cv": {"name": "kfold", "folds": 10}, "stability": False}
#: ``experiment=pretrain_mmoe``, with few folds, since only its final model is used.
NETWORK_DESIGN = Design(
    "log_span",
    "mmoe",
    {"name": "kfold", "folds": 2, "inner_folds": 2},
    read_option("experiment/pretrain_mmoe")["trainer"],
    stability=False,
)


def select_task(cohort: Cohort, name: str) -> Cohort:
    index = [task.name for task in cohort.tasks].index(name)
    task = replace(cohort.tasks[index], auxiliary=False)
    selected = replace(cohort, tasks=(task,), targets=cohort.targets[:, [index]], eligible=None)
    return selected.leave_out(np.isnan(selected.targets[:, 0]), "no known target")


def train_model(cohort: Cohort, design: Design) -> SavedModel:
    with tempfile.TemporaryDirectory() as directory:
        return load_model(run_study(cohort, design, directory, report=False).path)


def score_draws(cohort: Cohort, design: Design, train_size: int, draw_count: int) -> dict[str, float]:
    """Return the mean test score of ``draw_count`` random splits, and the score without transfer if there is any."""
    splitter = StratifiedShuffleSplit(draw_count, train_size=train_size, test_size=None, random_state=0)
    design = replace(design, cv=splitter)
    with tempfile.TemporaryDirectory() as directory:
        (assessment,) = run_study(cohort, design, directory, report=False).metrics()["assessment"].values()
    baseline = {"alone": assessment["borrowing"]["alone"]["value"]} if "borrowing" in assessment else {}
    return {**baseline, "score": assessment["intervals"][assessment["metric"]]["value"]}


def compute_rows(root: Path, train_size: int, draw_count: int) -> Iterator[dict[str, object]]:
    score = partial(score_draws, train_size=train_size, draw_count=draw_count)
    abide = cohorts.load_cohort("ABIDE", root, auxiliary=AUXILIARY_COLUMNS)
    default = Design(**BASE_SETTINGS)
    for site in SITES:
        site_mask = abide.subjects["site"].str.fullmatch(f"{site}(_.)?").to_numpy()
        auxiliary_source = abide.leave_out(site_mask, "held out")
        source = auxiliary_source.select_tasks(abide.scored_mask)
        shuffled = replace(source, targets=np.random.default_rng(0).permutation(source.targets))
        transfer, control = (replace(default, pretrained=train_model(item, default)) for item in (source, shuffled))
        auxiliary = replace(default, pretrained=train_model(auxiliary_source, default))
        frozen = Design("pretrained", "finetune", pretrained=train_model(source, NETWORK_DESIGN), **BASE_SETTINGS)
        for task in (task for task, sites in TASK_SITES.items() if site in sites):
            cohort = select_task(abide.leave_out(~site_mask, "another site"), task)
            scores = score(cohort, transfer)
            row = {"task": task, "site": site, "alone": scores["alone"], "borrowing": scores["score"]}
            row["with auxiliary tasks"] = score(cohort, auxiliary)["score"]
            row["frozen MMoE"] = score(cohort, frozen)["score"]
            yield row | {"from shuffled labels": score(cohort, control)["score"]}
    peking = select_task(cohorts.load_cohort("ADHD-200", root, query="Site == 1"), "age")
    scores = score(peking, replace(default, pretrained=train_model(abide.select_tasks(abide.scored_mask), default)))
    yield {"task": "age", "site": "Peking", "alone": scores["alone"], "borrowing": scores["score"]}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.borrowing", description=__doc__)
    parser.add_argument("data_root", type=Path)
    parser.add_argument("--size", type=int, default=40, help="training subjects in a draw")
    parser.add_argument("--draws", type=int, default=50)
    options = parser.parse_args()
    table = pd.DataFrame(compute_rows(options.data_root, options.size, options.draws)).set_index(["task", "site"])
    for part in (table.sort_index(), table.groupby("task").mean()):
        print(part.to_string(float_format="{:.3f}".format, na_rep=""), end="\n\n")


if __name__ == "__main__":
    main()
