"""Ridge regressions that predict the target from covariates, with and without the imaging model's output."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from neuromtl.fits import Split

#: The ridge penalty. It has the weight of one subject: it stabilises a tiny site and barely affects anything else.
PENALTY = 1.0
#: Covariates are clipped at this many training SDs, so that a mistyped age cannot dominate a fit.
MAX_Z_SCORE = 4.0
IMAGING = "imaging"
#: Every other numeric predictor also gets a quadratic term, or imaging would be credited with its curvature.
LINEAR_PREDICTORS = ("sex", "scan length", "dead regions", IMAGING)
#: An SD of at most this fraction of the values' magnitude is rounding error.
CONSTANT_TOLERANCE = 1e-9
#: Decision scores are rounded, so that rounding error does not rank subjects who tie, as all of one sex can.
DECISION_DECIMALS = 10


class _Ridge:
    """Ridge fits of ``target`` on column subsets of ``x``, on the mask ``train``, sharing a Gram matrix for speed."""

    def __init__(self, x: np.ndarray, target: np.ndarray, train: np.ndarray) -> None:
        self.x = x - x[train].mean(0)
        self.gram = self.x[train].T @ self.x[train] + PENALTY * np.eye(x.shape[1])
        self.moments = self.x[train].T @ (target[train] - target[train].mean(0))

    def predict_deviations(self, column_sets: list[tuple[int, ...]]) -> np.ndarray:
        """Return ``[set, subject, column]`` predictions from ``column_sets`` of ``x``, minus the training mean."""
        solutions = {}
        for columns in set(column_sets):
            indices = np.array(columns, int)
            solutions[columns] = np.zeros(self.moments.shape)
            solutions[columns][indices] = np.linalg.solve(self.gram[indices[:, None], indices], self.moments[indices])
        weights = np.array([solutions[columns] for columns in column_sets])
        return np.tensordot(self.x, weights, (1, 1)).swapaxes(0, 1)


def predict_baselines(
    covariates: Mapping[str, np.ndarray],
    target: np.ndarray,
    folds: list[Split],
    imaging: list[np.ndarray | None],
    models: Iterable[tuple[str, ...]],
    categorical: Collection[str] = (),
) -> dict[tuple[str, ...], np.ndarray]:
    """Fit a ridge regression of ``target`` for each of ``models`` in each fold, and return its out-of-fold outputs.

    Each is ``[2, repeat, subject, column]``: the predictions, then the same standardised on the training subjects.
    It is NaN for an untested subject, and in a fold that lacks one of the model's predictors.

    Args:
        covariates: by name, ``[subject, column]`` values that are NaN where missing.
        target: ``[subject, column]``, with a column for each class of a multiclass task.
        imaging: for each fold, the imaging model's held-out output for each subject, or None. Its weight is learned
            from the training subjects who have one, and the covariates' weights from all training subjects.
        models: the names of each model's predictors: keys of ``covariates``, and ``IMAGING``.
        categorical: the covariates, besides site, whose columns are indicators.
    """
    models = list(models)
    outputs = np.full((len(models), 2, max(fold.repeat for fold in folds) + 1, *target.shape), np.nan)
    for fold, scores in zip(folds, imaging, strict=True):
        if not (fold.train.any() and fold.test.any()):
            continue
        blocks = {
            name: _encode_levels(values, fold.train)
            if name in categorical
            else _encode_covariate(name, values, fold.train)
            for name, values in covariates.items()
        }
        scores = np.full(target.shape, np.nan) if scores is None else scores.reshape(len(scores), -1)
        has_score = fold.train & np.isfinite(scores).all(1)
        if has_score.sum() > 1 and np.isfinite(scores[fold.test]).all():
            blocks[IMAGING] = _encode_covariate(IMAGING, scores, has_score)
        indices = [index for index, model in enumerate(models) if blocks.keys() >= set(model)]
        if indices:
            fold_outputs = _predict_fold(blocks, target, fold, has_score, [models[index] for index in indices])
            outputs[np.ix_(indices, [0, 1], [fold.repeat], np.flatnonzero(fold.test))] = fold_outputs[:, :, None]
    return dict(zip(models, outputs, strict=True))


def _predict_fold(
    blocks: Mapping[str, np.ndarray],
    target: np.ndarray,
    fold: Split,
    has_score: np.ndarray,
    models: list[tuple[str, ...]],
) -> np.ndarray:
    """Return ``[model, 2, test subject, column]`` outputs. ``has_score`` masks the training rows with ``IMAGING``."""
    ends = np.cumsum([0, *(block.shape[1] for block in blocks.values())])
    columns = {name: range(ends[index], ends[index + 1]) for index, name in enumerate(blocks)}
    x = np.hstack([np.empty((len(target), 0)), *blocks.values()])
    column_sets = [tuple(column for name in model if name != IMAGING for column in columns[name]) for model in models]
    deviations = _Ridge(x, target, fold.train).predict_deviations(column_sets)
    variance = np.mean(deviations[:, fold.train] ** 2, 1)
    if stacked := [index for index, model in enumerate(models) if IMAGING in model]:
        covariate_sets = [column_sets[index] for index in stacked]
        imaging_sets = [(*indices, *columns[IMAGING]) for indices in covariate_sets]
        parts = _Ridge(x, target, has_score).predict_deviations(imaging_sets + covariate_sets)
        deviations[stacked] += parts[: len(stacked)] - parts[len(stacked) :]
        variance[stacked] = np.mean(deviations[stacked][:, has_score] ** 2, 1)
    std = np.sqrt(variance[:, None])
    is_constant = std <= CONSTANT_TOLERANCE * np.abs(target[fold.train]).max(0)
    deviations = deviations[:, fold.test]
    decisions = (deviations / np.where(is_constant, np.inf, std)).round(DECISION_DECIMALS)
    return np.stack([target[fold.train].mean(0) + deviations, decisions], 1)


def _encode_levels(indicators: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Return the ``indicators`` of the categories in ``train``, with their training mean for any other subject."""
    indicators = indicators[:, (indicators[train] == 1).any(0)]
    observed_mask = (indicators == 1).any(1)
    if not observed_mask.any():
        return indicators
    return np.where(observed_mask[:, None], indicators, indicators[train & observed_mask].mean(0))


def _encode_covariate(name: str, values: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Return clipped z-scores (by ``train`` rows; NaN as 0), and any squares of them. Site is unchanged."""
    if name == "site":
        return values
    z = np.zeros_like(values)
    for column, raw in zip(z.T, values.T, strict=True):
        observed_mask = np.isfinite(raw)
        train_values = raw[train & observed_mask]
        if len(train_values) and train_values.min() < train_values.max():
            column[observed_mask] = ((raw[observed_mask] - train_values.mean()) / train_values.std()).clip(
                -MAX_Z_SCORE, MAX_Z_SCORE
            )
    return z if name in LINEAR_PREDICTORS else np.hstack([z, z**2])
