import io
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import neuromtl
from tests.paths import REPOSITORY


def read_code_blocks(page):
    return re.findall(r"```(\w+)[^\n]*\n(.*?)```", (REPOSITORY / "docs" / page).read_text(), re.DOTALL)


def test_the_network_tutorial_runs_as_written(command, monkeypatch):
    exec(read_code_blocks("tutorial.md")[0][1], {})
    shutil.copy(REPOSITORY / "examples" / "my_network.py", ".")
    monkeypatch.syspath_prepend(Path.cwd())
    blocks = read_code_blocks("own-network.md")
    for block in (block for language, block in blocks if language == "bash"):
        program, *arguments = shlex.split(block.replace("\\\n", ""))
        command(program.removeprefix("neuromtl-"), *arguments)
    assert Path("runs/network/report.html").is_file()
    assert neuromtl.RunFolder("runs/network").scores.query("metric == 'auroc'")["mean"].mean() > 0.6

    _, prediction_code, loss_code = (block for language, block in blocks if language == "python")
    output = subprocess.run([sys.executable, "-c", prediction_code], capture_output=True, text=True, check=True).stdout
    expected = pd.read_csv("runs/new/predictions.tsv", sep="\t").query("subject == 'sub-new000'")["prediction"]
    np.testing.assert_allclose(pd.read_csv(io.StringIO(output), index_col=0).iloc[0], expected, atol=1e-5)
    exec(loss_code, {"__name__": "manual"})
