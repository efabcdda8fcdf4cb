"""Time the cross-validation of MMoE at the paper's size."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial

import torch
from sklearn.metrics import roc_auc_score

from benchmarks import peers
from benchmarks.measure import HAS_GPU, Row, get_peak_gb, is_installed, time_call
from neuromtl.fits import Fits, Split
from neuromtl.models.base import FeatureMatrix, Problem, train_in_chunks
from neuromtl.models.engine import Engine, TrainerSettings
from neuromtl.models.networks.finetuning import MMoEFinetune
from neuromtl.models.networks.mmoe import MMoE
from neuromtl.tasks import Task

PRECISIONS = ("bf16-mixed", 32) if HAS_GPU else (32,)
PEERS = {
    "plain Lightning": peers.run_reference,
    "careful Lightning": peers.run_optimized,
    "DeepCTR-Torch": peers.run_deepctr,
}
#: A peer trains folds sequentially, so its total time is extrapolated from this many folds.
PEER_FOLD_COUNT = 3


def create_problem(subject_count: int, feature_count: int, fold_count: int, engine: Engine) -> Problem:
    """Return two binary tasks with ``fold_count`` folds of repeated 10-fold CV, and inputs scaled like correlations."""
    generator = torch.Generator().manual_seed(0)
    x = 0.2 * torch.randn(subject_count, feature_count, generator=generator)
    cases = torch.randint(2, (subject_count, 1), generator=generator)
    x += (cases - 0.5) * 0.45 / feature_count**0.5 * torch.randn(feature_count, generator=generator)
    first_task_mask = torch.arange(subject_count)[:, None] % 7 < 4
    targets = cases.double().where(torch.cat([first_task_mask, ~first_task_mask], 1), torch.nan)
    fold_indices = torch.rand(-(-fold_count // 10), subject_count, generator=generator).argsort(1) % 10
    test_masks = (fold_indices[:, None] == torch.arange(10)[:, None]).flatten(0, 1)[:fold_count]
    settings = {name: torch.full((fold_count,), value, dtype=torch.float64) for name, value in MMoE().grid()[0].items()}
    fits = Fits.from_splits(Split(~mask, mask, seed) for seed, mask in enumerate(test_masks.numpy()))
    tasks = (Task("a", "binary"), Task("b", "binary"))
    return Problem([FeatureMatrix(x.to(engine.device))], targets[None], tasks, replace(fits, settings=settings))


def get_sizes(quick: bool) -> tuple[int, int, int, int]:
    """Return the subject, feature, epoch and fold counts."""
    return (300, 200, 4, 2) if quick else (1811, 4361, 20, 100 if HAS_GPU else 2)


def create_engine(epoch_count: int, precision: int | str = PRECISIONS[0]) -> Engine:
    return Engine.create(TrainerSettings(max_epochs=epoch_count, precision=precision))


def compute_auroc(problem: Problem, scores: torch.Tensor) -> float:
    """Return the AUROC of ``scores``, which concatenates the test scores of the first folds."""
    targets = torch.cat(
        [problem.targets[0][problem.get_prediction_indices(split)] for split in range(len(problem.fits))]
    )
    return roc_auc_score(targets[: len(scores)], scores)


def mmoe(quick: bool) -> Iterator[Row]:
    subject_count, feature_count, epoch_count, fold_count = get_sizes(quick)
    problem = create_problem(subject_count, feature_count, fold_count, create_engine(epoch_count))
    peer_fold_count = min(fold_count, PEER_FOLD_COUNT)
    step_counts = -(-problem.fits.splits.train.sum(1) // 64)

    def run_neuromtl(precision: int | str, epoch_count: int) -> torch.Tensor:
        chunks = train_in_chunks(MMoE(), problem, create_engine(epoch_count, precision))
        scores = torch.cat([trained.scores for _, trained in chunks])[:peer_fold_count]
        return scores[~scores.isnan()]

    def run_peer(peer: Callable, epoch_count: int) -> torch.Tensor:
        torch.manual_seed(0)
        x = problem.matrices[0].base.cpu()
        y = problem.targets[0].float()
        folds = enumerate(problem.fits.splits.train[:peer_fold_count])
        with warnings.catch_warnings(action="ignore"), redirect_stdout(None):
            return torch.cat(
                [peer(x[rows], y[rows], x, epoch_count)[problem.get_prediction_indices(fold)] for fold, rows in folds]
            )

    def measure(run: Callable, measured_count: int) -> tuple[float, float, float]:
        """Return the seconds for all folds, the marginal milliseconds per step of one model, and the AUROC."""
        seconds, scores = time_call(partial(run, epoch_count))
        extra_seconds = time_call(partial(run, 4))[0] - time_call(partial(run, 1))[0]
        step_time = extra_seconds / (3 * int(step_counts[:measured_count].sum()))
        return seconds * fold_count / measured_count, 1e3 * step_time, compute_auroc(problem, scores)

    results = {precision: measure(partial(run_neuromtl, precision), fold_count) for precision in PRECISIONS}
    size = f"{fold_count} folds, {subject_count:,} x {feature_count:,}, {epoch_count} epochs"
    peak = get_peak_gb()
    for name, peer in PEERS.items():
        is_missing = peer is peers.run_deepctr and not is_installed("deepctr_torch")
        if not is_missing:
            # A warm-up run keeps the peer's start-up time out of the extrapolation.
            run_peer(peer, 1)
            peer_seconds, peer_step_time, peer_auroc = measure(partial(run_peer, peer), peer_fold_count)
        for precision, (seconds, step_time, auroc) in results.items():
            work = f"MMoE, {size}, precision {precision}"
            if is_missing:
                yield Row(work, f"{name} is not installed", seconds, peak_gb=peak)
                continue
            notes = f"steady ms a step: {step_time:.3g}, {peer_step_time:.3g}"
            if peer_fold_count < fold_count:
                notes += f"; the peer's time is scaled up from {peer_fold_count} folds"
            yield Row(work, name, seconds, peer_seconds, f"AUROC {auroc:.3f}, {peer_auroc:.3f}", notes, peak)


def finetune(quick: bool) -> Iterator[Row]:
    subject_count, feature_count, epoch_count, fold_count = get_sizes(quick)
    engine = create_engine(epoch_count)
    problem = create_problem(subject_count, feature_count, fold_count, create_engine(epoch_count))
    # A warm-up run keeps compilation out of the first measurement.
    MMoEFinetune(tuning_epochs=1).train(create_problem(subject_count, feature_count, 2, engine), create_engine(1))
    full_seconds, full = time_call(lambda: MMoE().train(problem, engine))
    states = [full.state(fit) for fit in range(fold_count)]
    model = MMoEFinetune(tuning_epochs=epoch_count)
    seconds, tuned = time_call(lambda: model.retrain_towers(states, problem, engine))
    aurocs = [compute_auroc(problem, trained.scores[~trained.scores.isnan()]) for trained in (tuned, full)]
    work = f"Fine-tuning, {fold_count} folds, {subject_count:,} x {feature_count:,}, {epoch_count} epochs"
    yield Row(work, "full training", seconds, full_seconds, f"AUROC {aurocs[0]:.3f}, {aurocs[1]:.3f}")
