"""The verdict's sentences are consistent for every combination of interval, permutation test and baselines."""

import json
import shutil
from itertools import product

import pytest
from rich.console import Console

from neuromtl.report.reading import Run
from neuromtl.report.sections.verdicts import build_result_section
from neuromtl.report.summary import print_summary
from neuromtl.statistics.findings import add_verdicts, format_p_value, format_verdict
from neuromtl.statistics.run_metrics import RunMetrics
from neuromtl.statistics.serialization import from_json, to_json
from neuromtl.study.design import Design
from neuromtl.study.folds import KFold
from neuromtl.study.run_folder import RunFolder
from tests.studies import create_small_cohort, run_study

CLAIMS = {"beats": "predicts this better than chance", "chance": "is not shown to predict this", "mixed": "is mixed"}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    design = Design("pearson", "ridge", KFold(folds=3, inner_folds=2), permutations=19, stability=False)
    return run_study(create_small_cohort(), design, tmp_path_factory.mktemp("study"))


def create_interval(low):
    return {"value": low + 0.08, "low": low, "high": low + 0.16}


def edit_metrics(study, above, p, adds=False, count=999):
    """Return metrics of one task that site predicts, and whose within-site interval includes chance."""
    metrics = study.metrics()
    assessment = metrics["assessment"]["asd"]
    assessment["intervals"]["auroc"] = create_interval(0.55 if above else 0.48)
    assessment.update(above_chance=above, p_holm=None, within_site=create_interval(0.45), findings=[])
    assessment["covariates"]["alone"]["site"]["score"] = create_interval(0.6)
    assessment["covariates"]["imaging_adds"] = adds
    tests = (
        {}
        if p is None
        else {"asd": metrics["permutations"]["asd"] | {"p": p, "count": count, "p_holm": None, "task_count": 1}}
    )
    return metrics | {
        "assessment": {"asd": assessment},
        "targets": {"asd": metrics["targets"]["asd"]},
        "permutations": tests,
        "edges": {},
    }


@pytest.mark.parametrize(("above", "p", "adds"), list(product([True, False], [None, 0.03, 0.3], [True, False])))
def test_the_summary_and_the_report_give_one_verdict(study, tmp_path, above, p, adds):
    expected = {(True, 0.3): "mixed", (False, 0.03): "mixed"}.get((above, p), "beats" if above else "chance")
    run = RunFolder(shutil.copytree(study.path, tmp_path / "run"))
    (run.path / "metrics.json").write_text(json.dumps(edit_metrics(study, above, p, adds)))
    console = Console(width=500, record=True)
    print_summary(run, console)
    printed = console.export_text().strip()
    (verdict,) = [block for block in build_result_section(Run(run)) if block.kind == "verdict"]
    assert printed.splitlines()[0] == f"asd: {verdict.text}"
    assert all(line.text in printed for line in verdict.findings if line.is_warning)
    printed += "".join(line.text for line in verdict.findings)
    assert [name for name, claim in CLAIMS.items() if claim in printed] == [expected]
    assert ("may be only site" in printed) == (above and p != 0.03 and not adds)
    assert ("Imaging adds to the covariates:" in printed) == (adds and expected == "beats")
    if p == 0.03:
        assert "Imaging is not shown" not in printed and "does not beat chance" not in printed


def test_a_run_records_its_verdict_and_recomputing_it_is_idempotent(study):
    metrics = study.metrics()
    assert all(assessment["verdict"] in CLAIMS for assessment in metrics["assessment"].values())
    assert to_json(add_verdicts(from_json(RunMetrics, metrics))) == metrics


def test_a_test_with_too_few_permutations_for_the_level_is_ignored(study):
    assert (
        add_verdicts(from_json(RunMetrics, edit_metrics(study, True, 0.1, count=9))).assessment["asd"].verdict
        == "beats"
    )


def test_rounding_preserves_the_side_of_the_threshold(study):
    metrics = edit_metrics(study, True, None)
    metrics["assessment"]["asd"]["intervals"]["auroc"] = create_interval(0.503)
    assert "0.503 to" in format_verdict(from_json(RunMetrics, metrics), "asd")
    assert (format_p_value(0.0503), format_p_value(0.03)) == ("p = 0.0503", "p = 0.03")
