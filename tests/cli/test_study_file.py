from pathlib import Path

import pytest

from neuromtl.cli.study_file import register_study_files


@pytest.mark.parametrize("text", ["", "# a comment\n", "---\n", "{}"])
@pytest.mark.parametrize("name", ["train", "evaluate"])
def test_an_empty_study_file_is_refused(refusal, name, text):
    Path("study.yaml").write_text(text)
    assert "study.yaml is empty" in refusal(name, "experiment=study.yaml", "data=simulated")


@pytest.mark.parametrize("text", ["model: ridge", "data:", "experiment: finetune"])
def test_a_study_without_a_cohort_is_refused(refusal, text):
    Path("study.yaml").write_text(text)
    assert "names no cohort" in refusal("train", "experiment=study.yaml")


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("model: ridge", ["data=abide"]),
        ("model: ridge", ["data.subjects=40"]),
        ("experiment: mmoe_finetune", []),
        ("defaults: [{override /data: abide}]", []),
    ],
)
def test_a_cohort_can_be_named_elsewhere(tmp_path, text, arguments):
    path = tmp_path / "study.yaml"
    path.write_text(text)
    assert register_study_files([f"experiment={path}", *arguments])[1:] == arguments
