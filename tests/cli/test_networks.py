"""Networks from the command line: debug runs, the user's class, grids, and runs that lack newer keys."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from torch.optim.optimizer import register_optimizer_step_post_hook

from neuromtl import Design, load_model
from neuromtl.configs import read_option
from neuromtl.errors import InapplicableMethodError, InputError
from neuromtl.report.reading import Run
from neuromtl.report.sections.methods import build_study_methods
from neuromtl.report.sections.training import build_training_section
from neuromtl.study.run_folder import RunFolder
from neuromtl.tracking.public import filter_public_config
from tests.studies import create_small_cohort, create_small_design, run_study

SMALL_STUDY = (
    *("data.subjects=60", "data.regions=8", "features=pearson", "cv.folds=2", "cv.repeats=1", "cv.inner_folds=2"),
    *("trainer.max_epochs=1", "trainer.accelerator=cpu", "stability=false", "report=false"),
)
USER_MODEL = ("model=torch", "model.network=private_file.py:Small", "model.batch_fits=false")
SOURCE = """
from torch import nn

class Small(nn.Sequential):
    def __init__(self, input_size, output_count, hidden=4, activation="ReLU"):
        super().__init__(nn.Linear(input_size, hidden), getattr(nn, activation)(), nn.Linear(hidden, output_count))
"""


def read_methods(path):
    return next(build_study_methods(Run(RunFolder(path)))).text


@pytest.mark.parametrize("batch_size", [4, 64])
def test_debug_takes_two_steps_and_writes_nothing(command, batch_size):
    Path("private_file.py").write_text(SOURCE)
    steps = []
    with register_optimizer_step_post_hook(lambda *arguments: steps.append(1)):
        output = command(
            "train", *SMALL_STUDY, *USER_MODEL, f"model.batch_size={batch_size}", "debug=true", "logger=csv"
        )
    assert len(steps) == 2
    assert "Test input: [8, 28]. Output: [8, 2]." in output
    assert "Training loss" in output
    assert not Path("runs").exists()


def test_debug_fits_a_linear_model(command):
    assert "The debug run passed" in command("train", *SMALL_STUDY, "model=centralized_ridge", "debug=true", "out=run")
    assert not Path("run").exists()


def test_a_users_network_is_tuned_evaluated_and_never_imported_from_a_run(command, refusal):
    Path("private_file.py").write_text(SOURCE)
    arguments = ("train", *SMALL_STUDY, *USER_MODEL, "model.parameters={hidden:3,activation:[ReLU,Tanh]}")
    command(*arguments)
    (run,) = Path("runs").glob("simulated-pearson-torch-????????")
    assert set(RunFolder(run).table("selection.tsv")["parameters.activation"]) == {"ReLU", "Tanh"}
    assert "selection" in [getattr(block, "name", None) for block in build_training_section(Run(RunFolder(run)))]
    assert "the PyTorch network Small. Its arguments were hidden: 3; activation: ReLU or Tanh." in read_methods(run)
    assert not any(b"private_file" in path.read_bytes() for path in (run / "model").iterdir())
    assert filter_public_config(RunFolder(run).config())["model.network"] == "Small"
    assert "torch (Small)" in repr(load_model(run, "private_file.py:Small"))
    command("evaluate", f"run={run}", "network=private_file.py:Small", "out=new", "report=false", "permutations=0")
    assert RunFolder(Path("new")).predictions["prediction"].notna().all()

    Path("private_file.py").write_text(SOURCE.replace("nn.Linear(hidden, output_count)", "nn.LazyLinear(output_count)"))
    assert "the code of private_file.py:Small differs" in refusal(*arguments, f"out={run}")

    Path("other.py").write_text("open('imported', 'w').close()")
    description = json.loads((run / "model/model.json").read_text())
    description["model"] |= {"network": "other.py:Small", "module": "other.py:Loss"}
    (run / "model/model.json").write_text(json.dumps(description))
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("private_file", "other"))
    assert "network=my_file.py:Small" in refusal("evaluate", f"run={run}")
    cohort = create_small_cohort(subjects=20, regions=8)
    with pytest.raises(InputError, match="needs the code"):
        Design(pretrained=run).pretrained[0].predict_cohort(cohort)
    load_model(run, "private_file.py:Small")
    assert not Path("imported").exists()


def test_a_key_that_a_stored_config_lacks_counts_as_its_default(command, refusal):
    arguments = ("train", *SMALL_STUDY, "model.hidden=4", "model.experts=2")
    command(*arguments)
    run = next(Path("runs").iterdir()).rename("runs/simulated-pearson-mmoe-00000000")
    config = RunFolder(run).config()
    for key in read_option("model/_network").keys() - {"learning_rate", "batch_size", "patience", "validation"}:
        del config["model"][key]
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    command(*arguments)
    assert list(Path("runs").iterdir()) == [run]
    assert "Adam (learning rate 0.001, batches of 64)" in read_methods(run)
    assert "model.optimizer" in refusal(*arguments, "model.optimizer=sgd", f"out={run}")


def test_the_methods_describe_a_series_model_and_its_optimizer(tmp_path):
    cohort = create_small_cohort(subjects=40, regions=8)
    controls = {"optimizer": "sgd", "weight_decay": 0.01, "scheduler": "linear", "mixup": 0.2, "batch_fits": False}
    design = create_small_design(model={"name": "mean_mlp", "hidden": 4, **controls}, trainer={"max_epochs": 1})
    run = run_study(cohort, design, tmp_path / "run")
    text = read_methods(run.path)
    for phrase in ("Popov et al., 2024", "time series", "momentum 0.9, weight decay 0.01", "linearly", "mixup"):
        assert phrase in text
    assert "The features were" not in text
    assert "matrix of correlations" not in text
    assert np.isnan(run.edges["weight"]).all()
    with pytest.raises(InapplicableMethodError, match="no time series"):
        run_study(cohort.replace_input(edges=cohort.edges), design, tmp_path / "matrices")
