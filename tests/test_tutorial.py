import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

import neuromtl
from tests.paths import REPOSITORY

TUTORIAL = REPOSITORY / "docs" / "tutorial.md"


def test_the_tutorial_runs_as_written(command):
    for language, block in re.findall(r"```(\w+)\n(.*?)```", TUTORIAL.read_text(), re.DOTALL):
        if language == "python":
            exec(block, {})
        elif language == "yaml":
            Path("study.yaml").write_text(block)
        else:
            for line in block.replace("\\\n", "").splitlines():
                program, *arguments = shlex.split(line)
                command(program.removeprefix("neuromtl-"), *arguments)
    assert sorted(path.name for path in Path("runs").iterdir()) == [
        "borrowed",
        "clinic",
        "earlier",
        "large",
        "new",
        "tuned",
    ]
    predicted = pd.read_csv("runs/new/predictions.tsv", sep="\t").pivot(
        index="subject", columns="task", values="prediction"
    )
    assert predicted.shape == (10, 3)
    single = neuromtl.load_model("runs/clinic").predict("new/series/sub-new000_timeseries.tsv")
    assert single.iloc[0].to_dict() == pytest.approx(predicted.iloc[0].to_dict())
