"""The GPU's fast paths against the reference paths: on a GPU if there is one, and otherwise in Triton's interpreter."""

from dataclasses import replace

import pytest
import torch

from neuromtl.data.views.connectivity import to_matrices
from neuromtl.features import spd
from neuromtl.kernels import gpu
from neuromtl.models.base import FeatureMatrix
from neuromtl.models.linear.sparse import Centralized
from neuromtl.models.networks import finetuning, mmoe
from neuromtl.models.networks.fused import network
from neuromtl.models.networks.fused.input_layer import FusedInputLayer, InputLayer
from neuromtl.models.solvers import options
from neuromtl.models.solvers.objective import ObjectiveForm
from neuromtl.models.solvers.path_driver import compute_residual_floor
from neuromtl.models.solvers.proximal import proximal_steps
from neuromtl.models.solvers.proximal.batch import Batch
from neuromtl.study.folds import KFold
from neuromtl.tasks import Task
from tests.studies import (
    EXACT_TRAINER,
    TINY_NETWORK,
    compute_predictions,
    create_engine,
    create_random_problem,
    create_small_cohort,
    create_small_design,
)

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


@pytest.fixture(autouse=True)
def enable_kernels(monkeypatch):
    monkeypatch.setenv("NEUROMTL_GPU_KERNELS", "1")


def create_problem(model, dtype=torch.float32, **changes):
    problem = create_random_problem(model, dtype, validation=getattr(model, "patience", None) is not None)
    matrices = [FeatureMatrix(view.base.repeat(1, 3).to(DEVICE)) for view in problem.matrices]
    return replace(problem, matrices=matrices, **changes)


def train(model, problem=None, **settings):
    return model.train(
        problem or create_problem(model), create_engine(**{"precision": 32, "accelerator": DEVICE, **settings})
    )


def test_the_fused_input_layer_trains_as_the_reference_layer(monkeypatch):
    kernels = pytest.importorskip("neuromtl.models.networks.fused.kernels")
    # Small tiles, so that a small problem has several and ragged last ones.
    for name, size in {"SEGMENT": 32, "FEATURES": 16, "OUTPUTS": 16, "VALUES": 64}.items():
        monkeypatch.setattr(kernels, name, size)
    model, results = mmoe.MMoE(experts=3, **{**TINY_NETWORK, "batch_size": 25}), []
    for layer in (InputLayer, FusedInputLayer):
        monkeypatch.setattr(mmoe, "select_input_layer", lambda *_, layer=layer: layer)
        monkeypatch.setattr(network, "use_kernels", lambda *_, layer=layer: layer is FusedInputLayer)
        results.append(train(model, gradient_clip_val=0.5))
    torch.testing.assert_close(results[1].scores, results[0].scores, rtol=1e-5, atol=1e-5, equal_nan=True)
    for fit in range(3):
        torch.testing.assert_close(results[1].state(fit), results[0].state(fit))


@needs_gpu
@pytest.mark.parametrize(("precision", "tolerance"), [(32, 1e-4), ("bf16-mixed", 0.05), ("16-mixed", 0.05)])
@pytest.mark.parametrize(
    "model", [mmoe.MMoE(experts=3, patience=2, **TINY_NETWORK), finetuning.MMoEFinetune(**TINY_NETWORK)]
)
def test_replayed_steps_train_as_reference_steps(monkeypatch, model, precision, tolerance):
    replayed = train(model, precision=precision, max_epochs=4)
    monkeypatch.setenv("NEUROMTL_GPU_KERNELS", "0")
    reference = train(model, precision=precision, max_epochs=4)
    torch.testing.assert_close(replayed.scores, reference.scores, rtol=tolerance, atol=tolerance, equal_nan=True)


@needs_gpu
@pytest.mark.parametrize("batch_size", [64, 100])
@pytest.mark.parametrize(("precision", "tolerance"), [(32, 1e-3), ("bf16-mixed", 0.05)])
def test_full_tiles_train_as_the_reference_path(monkeypatch, batch_size, precision, tolerance):
    model = mmoe.MMoE(experts=3, hidden=100, batch_size=batch_size, learning_rate=1e-4)
    x = torch.randn(70, 1100, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    problem = replace(
        create_problem(model), matrices=[FeatureMatrix(x[:, :feature_count]) for feature_count in (1100, 700, 33)]
    )
    fused = train(model, problem, precision=precision, max_epochs=5)
    monkeypatch.setenv("NEUROMTL_GPU_KERNELS", "0")
    reference = train(model, problem, precision=precision, max_epochs=5)
    torch.testing.assert_close(fused.scores, reference.scores, rtol=tolerance, atol=tolerance, equal_nan=True)
    for fit, seed in enumerate(problem.fits.seed.tolist()):
        generator = torch.Generator(DEVICE).manual_seed(seed)
        initial_weights = model.create_architecture(2).initialize_weights(
            problem.matrices[fit].feature_count, generator, torch.float32
        )["input"]
        update = reference.state(fit)["input"] - initial_weights
        assert (fused.state(fit)["input"] - initial_weights - update).norm() < 5 * tolerance * update.norm()


@needs_gpu
def test_in_float64_a_gpu_solves_a_study_as_the_cpu_does():
    cohort = create_small_cohort()
    design = create_small_design(
        model=Centralized(gamma=(0.6, 0.3), coupling=(0.0, 1.0)), cv=KFold(folds=3, inner_folds=2)
    )
    cpu, cuda = (
        compute_predictions(cohort, replace(design, trainer=EXACT_TRAINER.model_copy(update={"accelerator": name})))[
            "prediction"
        ]
        for name in ("cpu", "cuda")
    )
    assert cuda.to_numpy() == pytest.approx(cpu.to_numpy(), abs=1e-6)


@needs_gpu
def test_replayed_steps_train_a_new_tasks_gate(monkeypatch):
    model = mmoe.MMoE(experts=3, **TINY_NETWORK)
    problem = create_problem(model)
    problem = replace(problem, fits=replace(problem.fits, matrix=torch.zeros(3, dtype=torch.long)))
    source_tasks = (problem.tasks[0], Task("other", "continuous"))
    tuning = finetuning.Finetune(batch_size=16).attach_source_network(
        train(model, problem).state(0), source_tasks, problem.tasks
    )
    replayed = train(tuning, problem)
    monkeypatch.setenv("NEUROMTL_GPU_KERNELS", "0")
    torch.testing.assert_close(replayed.scores, train(tuning, problem).scores, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize(
    ("form", "sizes", "dtype", "tolerance"),
    [
        (ObjectiveForm(root=True, penalty="squared"), (41, 12), torch.float64, 1e-7),
        (ObjectiveForm(root=True, penalty="paper"), (9, 20, 14), torch.float64, 1e-7),
        (ObjectiveForm(root=False), (20,), torch.float64, 1e-7),
        (ObjectiveForm(root=True, penalty="squared"), (41, 12), torch.float32, 1e-2),
    ],
)
def test_fused_proximal_steps_equal_reference_steps(monkeypatch, form, sizes, dtype, tolerance):
    monkeypatch.setattr(pytest.importorskip("neuromtl.models.solvers.proximal.kernels"), "TILE", 16)
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(DEVICE, dtype)

    mask = (draw(len(sizes), 2, max(sizes)) > -1).to(dtype)
    for task, size in enumerate(sizes):
        mask[task, :, size:] = 0
    y = draw(*mask.shape) * mask
    y -= mask * y.sum(2, keepdim=True) / mask.sum(2, keepdim=True)
    gamma, coupling = 0.5 + draw(len(sizes), 2).abs(), draw(2).abs() * (form.penalty is not None)
    floor = compute_residual_floor(y.norm(dim=-1))
    batch = Batch(form, [draw(size, 37) for size in sizes], mask, y, draw(2, 37).abs(), gamma, coupling, floor)
    weights = 0.1 * draw(len(sizes), 2, 37)
    # The curvature is too low, so that the first step is rejected.
    start = replace(proximal_steps.Iterate.create(weights, torch.full_like(gamma, 3.0)), momentum=0.1 * weights)
    results = []
    for fused in (False, True):
        monkeypatch.setattr(proximal_steps, "use_kernels", lambda *_, fused=fused: fused)
        results.append(vars(proximal_steps.descend(batch, start, y - batch.predict_centred(weights), 8)))
    assert not torch.allclose(results[0]["weights"], weights)
    torch.testing.assert_close(results[1], results[0], rtol=tolerance, atol=tolerance)


def test_gammas_solved_in_parallel_equal_those_solved_sequentially(monkeypatch):
    monkeypatch.setattr(options.SolverOptions, "uses_coordinate_descent", lambda *_: False)
    model = Centralized(tolerance=1e-6, coupling=0.0)
    problem, gammas = create_problem(model, torch.float64), torch.tensor([0.5, 0.1, 0.02, 0.01, 0.005]).double()
    x = torch.randn(70, 90, generator=torch.Generator().manual_seed(1), dtype=torch.float64).to(DEVICE)
    fits = problem.fits.take(torch.arange(3).repeat_interleave(5))
    fits = replace(fits, matrix=fits.matrix * 0, settings={"gamma": gammas.repeat(3)})
    results = []
    for is_parallel in (False, True):
        monkeypatch.setattr(options, "use_kernels", lambda *_, is_parallel=is_parallel: is_parallel)
        results.append(train(model, replace(problem, matrices=[FeatureMatrix(x)], fits=fits)))
    assert results[0].state(4)["gamma"].equal(results[0].state(3)["gamma"]), "the path ends early"
    for fit in range(15):
        torch.testing.assert_close(results[1].state(fit)["gamma"], results[0].state(fit)["gamma"])
    torch.testing.assert_close(results[1].scores, results[0].scores, rtol=0.01, atol=0.01, equal_nan=True)
    torch.testing.assert_close(results[1].warning_masks, results[0].warning_masks)


def test_logarithms_from_products_equal_those_from_eigenvalues():
    edges = torch.tensor(create_small_cohort(regions=60, volumes=30, dead_fraction=0).edges[:5], device=DEVICE)
    # From well conditioned, through each length of series, to singular.
    matrices = to_matrices(edges * edges.new_tensor([0.5, 0.98, 0.997, 0.99995, 1])[:, None])
    expected = spd._compute_exact_logarithm(matrices.double()).float()
    actual = spd._compute_series_logarithm(matrices)
    torch.testing.assert_close(actual[:3], expected[:3], rtol=0, atol=2e-4)
    torch.testing.assert_close(actual[3:], expected[3:], rtol=0, atol=0.02)


def test_tf32_setting_is_restored():
    with gpu.enable_tf32():
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert torch.get_float32_matmul_precision() == "highest"
