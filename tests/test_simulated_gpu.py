"""Small studies on a simulated GPU, which raises the same device errors as CUDA."""

from dataclasses import replace

import lightning as L
import numpy as np
import pytest
import torch

import neuromtl
from neuromtl import Cohort, Design, load_model
from neuromtl.data.simulated import Simulated
from neuromtl.kernels.gpu import restrict_paths
from neuromtl.models.base import FeatureMatrix
from neuromtl.models.linear import dual_ridge
from neuromtl.models.networks import fit_groups
from tests.networks import SMALL_ARCHITECTURES, SmallNetwork
from tests.paths import REPOSITORY
from tests.simulated_gpu import simulate_gpu
from tests.studies import TINY_NETWORK, create_engine, create_random_problem, run_study
from tests.study.fitting.test_transfer import create_related_cohort

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")

SOURCE = Simulated(subjects=72, regions=14, volumes=40, effect=4, sites=2, dead_fraction=0.1)
REGION_NAMES = [f"7Networks_LH_{network}_{n}" for n, network in enumerate(["Vis", "Default"] * 7, 1)]
FOLDS = {"name": "kfold", "folds": 2, "inner_folds": 2}
TWO_TASKS = {"tasks": [{"column": "case"}, {"column": "age"}]}
CASE, AGE = {"target": "case"}, {"target": "age"}
THICKNESS = np.random.default_rng(0).normal(size=(SOURCE.subjects, 4))
BY_SEX = {"target": "age", "split_by": "sex"}
CLASSES = {"target": "dx"}
LOOSE_SOLVER = {"gamma": 0.6, "tolerance": 1e-3}


def create_cohort(keys, source=SOURCE):
    table = source.table().assign(
        dx=lambda frame: frame["study"].where(frame["case"] == 1, "control"),
        relatives=lambda frame: np.arange(len(frame)) * 2 // 3,
        subject=lambda frame: frame["subject"] + f"-{source.seed}",
    )
    return Cohort.from_arrays(source.series(), table, site="site", region_names=REGION_NAMES, **keys)


def create_design(features="pearson", model="ridge", trainer=(), **keys):
    trainer = {"max_epochs": 2, **dict(trainer)}
    return Design(features, model, trainer=trainer, **{"cv": FOLDS, "stability": False, **keys})


def create_option(name, **keys):
    return {"name": name, **keys}


DEFAULT = {"features": "log_views", "model": create_option("centralized_ridge", alpha=[0.25, 4])}
ADJUSTED = create_option("log_views", combat=True, keep=["age"], confounds=["motion"], covariates=["age"])
#: A cohort's keys, and a design's. With networks' names, permutations also test the pairs of networks.
STUDIES = {
    "default": (TWO_TASKS, {**DEFAULT, "stability": True, "permutations": 3, "lesions": True, "subgroups": ["sex"]}),
    "coupled families": (
        {**BY_SEX, "group": "relatives"},
        {**DEFAULT, "permutations": 2, "cv": {**FOLDS, "folds": 3, "train_sizes": [20]}},
    ),
    "coupled cases": ({**CASE, "split_by": "study"}, {**DEFAULT, "trainer": {"precision": 64}}),
    "classes": (CLASSES, {**DEFAULT, "permutations": 2, "threshold": "balanced"}),
    "adjusted": (CASE, {**DEFAULT, "features": ADJUSTED}),
    **{
        f"adjusted rows, {solver}": (
            CASE,
            {
                "features": create_option("log_views", combat=True, keep=["age"], confounds=["motion"]),
                "model": create_option("centralized_ridge", alpha=4, solver=solver),
            },
        )
        for solver in ("exact", "iterative")
    },
    "more inputs": ({**CASE, "inputs": [{"features": THICKNESS}]}, DEFAULT),
    "cpm": (TWO_TASKS, {"model": create_option("cpm", threshold=[0.05, 0.2]), "permutations": 2}),
    "svm": (TWO_TASKS, {"features": "partial", "model": create_option("svm", C=1), "permutations": 1}),
    "rbf svm": (CASE, {"model": create_option("svm", C=1, kernel="rbf"), "class_weight": "balanced"}),
    "logistic": (CLASSES, {"features": "log_edges", "model": create_option("logistic", C=1)}),
    "kernel_ridge": (TWO_TASKS, {"features": "tangent_views", "model": "kernel_ridge", "permutations": 2}),
    "ridge": (
        AGE,
        {
            "features": create_option("tangent", reference="geometric"),
            "model": create_option("ridge", alpha=1, standardize=True),
            "permutations": 40,
        },
    ),
    "regression": (AGE, {"features": create_option("sklearn", estimator="PCA"), "model": "regression"}),
    "con_ridge": (BY_SEX, {"features": "tangent_span", "model": "con_ridge"}),
    "con_regression": (BY_SEX, {"model": "con_regression"}),
    "sklearn": (
        CASE,
        {
            "features": create_option("sklearn", estimator="SelectKBest"),
            "model": create_option("sklearn", estimator="SVC"),
        },
    ),
    "centralized": (
        BY_SEX,
        {"model": create_option("centralized", **LOOSE_SOLVER | {"gamma": [0.8, 0.6]}, coupling=1)},
    ),
    "centralized_paper": (BY_SEX, {"model": create_option("centralized", penalty="paper", **LOOSE_SOLVER)}),
    **{
        name: (BY_SEX, {"model": create_option(name, **LOOSE_SOLVER)})
        for name in ("lasso", "con_lasso", "mix_lasso", "mkl")
    },
    "mmoe": (
        TWO_TASKS,
        {"features": "log_span", "model": create_option("mmoe", experts=2, patience=1, **TINY_NETWORK)},
    ),
    "shared_bottom": (
        CASE,
        {
            "features": create_option("gbfs", neighbours=0, alpha=2),
            "model": create_option("shared_bottom", standardize=True, **TINY_NETWORK),
            "class_weight": "balanced",
            "trainer": {"gradient_clip_val": 0.5},
        },
    ),
    **{
        name: (CASE, {"model": create_option(name, batch_fits=True, **keys)})
        for name, keys in SMALL_ARCHITECTURES.items()
    },
    "torch": (
        TWO_TASKS,
        {"model": create_option("torch", network=SmallNetwork, input="matrix", standardize=True, patience=1, mixup=1)},
    ),
    "single_task": (BY_SEX, {"model": create_option("single_task", **TINY_NETWORK), "ensemble": 2}),
    "mmoe_finetune": (CLASSES, {"model": create_option("mmoe_finetune", experts=2, tuning_epochs=1, **TINY_NETWORK)}),
}
#: These use different code on a GPU, so their results are compared with the CPU's.
DEVICE_DEPENDENT = ("cpm", "centralized", "mkl", "mmoe", "shared_bottom")


@pytest.fixture(autouse=True)
def disable_gpu_kernels(monkeypatch):
    monkeypatch.setenv("NEUROMTL_GPU_KERNELS", "0")


def compute_predictions(cohort, design, directory):
    """Return the held-out predictions, followed by those of the saved model."""
    run = run_study(cohort, design, directory)
    return np.append(
        run.predictions["prediction"],
        load_model(run.path, getattr(design.model, "network", None)).predict_cohort(cohort),
    )


def predict_on_gpu(cohort, design, directory):
    with simulate_gpu() as operations:
        actual = compute_predictions(cohort, design, directory / "gpu")
    assert operations and np.isfinite(actual).all()
    return actual


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_runs_on_a_gpu(name, tmp_path):
    cohort, design = create_cohort(STUDIES[name][0]), create_design(**STUDIES[name][1])
    actual = predict_on_gpu(cohort, design, tmp_path)
    # Initial weights are sampled on the device, but the simulated GPU uses the CPU's generator.
    if name in DEVICE_DEPENDENT:
        np.testing.assert_allclose(actual, compute_predictions(cohort, design, tmp_path / "cpu"), rtol=5e-3, atol=5e-3)


def test_a_gpu_transfers_between_incomplete_targets(tmp_path):
    cohort = create_related_cohort()
    cohort.targets[1::10, 0] = np.nan
    design = create_design(model=DEFAULT["model"], cv={**FOLDS, "folds": 3}, permutations=1)
    actual = predict_on_gpu(cohort, design, tmp_path)
    np.testing.assert_allclose(actual, compute_predictions(cohort, design, tmp_path / "cpu"), rtol=5e-3, atol=5e-3)


@pytest.mark.parametrize(
    ("source_keys", "target_keys"),
    [(DEFAULT, DEFAULT), (STUDIES["mmoe"][1], {"features": "pretrained", "model": "finetune"})],
)
def test_a_gpu_starts_from_a_pretrained_run(source_keys, target_keys, tmp_path):
    source_run = run_study(create_cohort(TWO_TASKS), create_design(**source_keys), tmp_path / "earlier").path
    # One task that the source run has, and one that it lacks.
    new = create_cohort(
        {"tasks": [{"column": "case"}, {"column": "motion"}]}, SOURCE.model_copy(update={"subjects": 40, "seed": 1})
    )
    predict_on_gpu(new, create_design(**target_keys, pretrained=source_run, check_resemblance=False), tmp_path)


@pytest.mark.parametrize(
    "estimator",
    [neuromtl.CentralizedRegressor(), neuromtl.MMoEClassifier(max_epochs=2, random_state=0, **TINY_NETWORK)],
)
def test_an_estimator_fits_on_a_gpu(estimator):
    x = np.random.default_rng(0).normal(size=(40, 5))
    y, task = (x[:, 0] > 0).astype(int), np.arange(40) % 2
    expected = estimator.set_params(accelerator="cpu").fit(x, y, task).predict(x, task)
    with simulate_gpu() as operations:
        actual = estimator.set_params(accelerator="gpu").fit(x, y, task).predict(x, task)
    assert operations and actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    "module",
    [lambda: neuromtl.MMoEModule(2, 4, standardize=True), lambda: neuromtl.CentralizedModule(gamma=1.0, steps=20)],
)
def test_a_module_trains_under_the_users_trainer_on_a_gpu(module):
    data = neuromtl.CohortDataModule(create_cohort(TWO_TASKS), batch_size=32, validation=0.25)
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    with simulate_gpu() as operations:
        trainer, module = L.Trainer(accelerator="cuda", max_epochs=2, **quiet), module()
        trainer.fit(module, data)
        (scores,) = trainer.test(module, data, verbose=False)
    assert operations and np.isfinite(list(scores.values())).all()


class HostCopyNetwork(SmallNetwork):
    def forward(self, x):
        return super().forward(x * torch.ones(x.shape[1]).to(x))


@pytest.mark.parametrize(("network", "is_captured"), [(SmallNetwork, True), (HostCopyNetwork, False)])
def test_only_a_step_that_never_synchronises_is_captured(network, is_captured, monkeypatch):
    steps = []
    monkeypatch.setattr(fit_groups, "CudaGraphStep", lambda step, device: steps.append(step) or step)
    model = neuromtl.TorchModel(network, batch_size=16, batch_fits=True, scheduler="cosine", mixup=0.4)
    problem = create_random_problem(model, torch.float32)
    expected = model.train(problem, create_engine(precision=32)).scores
    with simulate_gpu(), restrict_paths(["module_graph"]):
        problem = replace(problem, matrices=[FeatureMatrix(matrix.base.cuda()) for matrix in problem.matrices])
        actual = model.train(problem, create_engine(accelerator="gpu", precision=32)).scores
    assert bool(steps) == is_captured
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-2, equal_nan=True)


def test_every_model_and_every_feature_pipeline_has_a_study():
    pipelines = [{"features": "pearson", "model": "ridge", **pipeline} for _, pipeline in STUDIES.values()]
    for group, pretrained_option in {"model": "finetune", "features": "pretrained"}.items():
        names = {keys[group] if isinstance(keys[group], str) else keys[group]["name"] for keys in pipelines}
        options = {path.stem for path in REPOSITORY.glob(f"conf/{group}/[!_]*")}
        assert names | {pretrained_option} == options - {"centralized_paper"}, "which is a preset of centralized"


@pytest.mark.parametrize(
    "operation",
    [
        lambda cpu, gpu: cpu + gpu,
        lambda cpu, gpu: cpu * gpu.sum(),
        lambda cpu, gpu: torch.cat([cpu, gpu]),
        lambda cpu, gpu: cpu.sum().add_(gpu.sum()),
        lambda cpu, gpu: gpu[1:].numpy(),
        lambda cpu, gpu: np.asarray(gpu * 2),
        lambda cpu, gpu: cpu[gpu > 0],
        lambda cpu, gpu: gpu.index_select(0, cpu.long()),
        lambda cpu, gpu: cpu.__setitem__(cpu > 0, gpu),
        lambda cpu, gpu: gpu.__setitem__([0, 1, 2], cpu),
        lambda cpu, gpu: gpu.long() @ gpu.long(),
        lambda cpu, gpu: gpu.normal_(generator=torch.Generator()),
    ],
)
def test_the_simulated_gpu_raises_the_device_errors_of_cuda(operation):
    operation(torch.ones(3), torch.ones(3))
    with simulate_gpu(), pytest.raises((RuntimeError, TypeError), match=r"device|cuda"):
        operation(torch.ones(3), torch.ones(3, device="cuda"))


def test_a_device_error_injected_into_the_default_model_stops_its_study(monkeypatch, tmp_path):
    monkeypatch.setattr(dual_ridge.DowndatedRidge, "solve", lambda self, y: self.precision @ y.cpu())
    with simulate_gpu(), pytest.raises(RuntimeError, match="same device"):
        run_study(create_cohort(TWO_TASKS), create_design(**DEFAULT), tmp_path)
