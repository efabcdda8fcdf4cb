"""The compiled loops that read a whole feature matrix, or select among its features.

``x`` is ``[subject, feature]``, and is read in place, at a fit's training rows only: those of regression ``block`` are
``rows[bounds[block] : bounds[block + 1]]``. numba compiles explicit loops many times faster than array expressions.
"""

import numpy as np
from numpy import ndarray as Array

from neuromtl.kernels.numba_compilation import compiled


@compiled
def centre_targets(y: Array, bounds: Array, out: Array, mean: Array, norm: Array) -> None:
    """Write each regression's part of ``y``, centred, to ``out[regression]``, and its ``mean`` and centred ``norm``."""
    for block in range(len(out)):
        start, count = bounds[block], bounds[block + 1] - bounds[block]
        total, squared_norm = 0.0, 0.0
        # Summed relative to the first value, so that a constant target is centred to exact zeros.
        for i in range(count):
            out[block, i] = y[start + i] - y[start]
        for i in range(count):
            total += out[block, i]
        mean[block] = y[start] + total / count if count else np.nan
        for i in range(count):
            out[block, i] = y[start + i] - mean[block]
            squared_norm += out[block, i] * out[block, i]
        norm[block] = np.sqrt(squared_norm)


@compiled
def compute_scales(
    x: Array,
    rows: Array,
    bounds: Array,
    standardize: bool,
    epsilon: float,
    mean: Array,
    scale: Array,
    y: Array | None,
    correlations: Array,
) -> float:
    """Write each regression's feature means to ``mean``, and each feature's 1/SD to ``scale``. Both must be zeros.

    ``scale`` is 1 without ``standardize``, and 0 if the SD is below ``epsilon`` times the RMS. Return the mean variance
    of the non-constant features after scaling, which is not finite if a value of ``x`` is not. With centred ``y``, the
    same pass adds the result of ``correlate`` to the zeros in ``correlations``.
    """
    origin = x[rows[0]]
    for block in range(len(mean)):
        sums, last = mean[block], bounds[block + 1] - 1
        for i in range(bounds[block], last + 1, 4):
            # An index past the block selects the origin row, which contributes zero.
            a, b = rows[i], rows[i + 1 if i + 1 <= last else 0]
            c, d = rows[i + 2 if i + 2 <= last else 0], rows[i + 3 if i + 3 <= last else 0]
            if y is not None:
                first, products = i - bounds[block], correlations[block]
                y_a, y_b, y_c, y_d = y[block, first], y[block, first + 1], y[block, first + 2], y[block, first + 3]
            for j in range(len(origin)):
                reference = np.float64(origin[j])
                p, q, r, s = x[a, j] - reference, x[b, j] - reference, x[c, j] - reference, x[d, j] - reference
                sums[j] += p + q + r + s
                scale[j] += p * p + q * q + r * r + s * s
                if y is not None:
                    products[j] += p * y_a + q * y_b + r * y_c + s * y_d
    total, varying_count = 0.0, 0
    for j in range(len(origin)):
        shift = 0.0
        for block in range(len(mean)):
            shift += mean[block, j] / len(rows)
            mean[block, j] = origin[j] + mean[block, j] / max(1, bounds[block + 1] - bounds[block])
        variance = scale[j] / len(rows) - shift * shift
        is_varying = variance > epsilon * epsilon * (variance + (origin[j] + shift) * (origin[j] + shift))
        scale[j] = 1 / np.sqrt(variance) if is_varying and standardize else 1.0 * is_varying
        total += variance * scale[j] * scale[j]
        varying_count += is_varying
        for block in range(len(correlations)):
            correlations[block, j] = abs(correlations[block, j]) * scale[j]
    return total / max(1, varying_count)


@compiled
def correlate(x: Array, rows: Array, bounds: Array, mean: Array, scale: Array, residual: Array, out: Array) -> None:
    """Write ``|centred, scaled feature . residual|`` to ``out[regression, feature]``. ``residual`` is zero-padded."""
    for block in range(len(out)):
        block_rows, centre, sums = rows[bounds[block] : bounds[block + 1]], mean[block], out[block]
        last, cast = len(block_rows) - 1, x.dtype.type
        for j in range(len(sums)):
            sums[j] = 0
        for i in range(0, len(block_rows), 4):
            a = block_rows[i]
            b = block_rows[min(i + 1, last)]
            c = block_rows[min(i + 2, last)]
            d = block_rows[min(i + 3, last)]
            p, q = cast(residual[block, i]), cast(residual[block, i + 1])
            r, s = cast(residual[block, i + 2]), cast(residual[block, i + 3])
            for j in range(len(sums)):
                m = centre[j]
                sums[j] += p * (x[a, j] - m) + q * (x[b, j] - m) + r * (x[c, j] - m) + s * (x[d, j] - m)
        for j in range(len(sums)):
            sums[j] = abs(sums[j]) * scale[j]


@compiled
def compute_gradient_norms(
    correlations: Array, loss_weight: Array, grouped: bool, working_set: Array, out: Array
) -> float:
    """Write each feature's gradient norm over tasks to ``out``, 0 in ``working_set``. Return the maximum, or NaN."""
    for j in range(len(out)):
        out[j] = 0
    for task in range(len(loss_weight)):
        row, factor = correlations[task], loss_weight[task]
        if grouped:
            for j in range(len(out)):
                out[j] = np.sqrt(out[j] * out[j] + (row[j] * factor) * (row[j] * factor))
        else:
            for j in range(len(out)):
                out[j] = out[j] if out[j] > row[j] * factor or out[j] != out[j] else row[j] * factor
    for j in working_set:
        out[j] = 0
    total, maximum = 0.0, 0.0
    for j in range(len(out)):
        total += out[j]
    for j in range(len(out)):
        if out[j] > maximum:
            maximum = out[j]
    return maximum if total < np.inf else np.nan


@compiled
def select_features(gradients: Array, low: float, high: float, capacity: int) -> tuple[Array, float]:
    """Return the sorted indices of about the ``capacity`` largest ``gradients`` above ``low``, and their threshold."""
    selected, count = np.empty(len(gradients), np.int64), 0
    for j in range(len(gradients)):
        selected[count] = j
        count += gradients[j] > low
    for _ in range(30):
        if count <= capacity + capacity // 8:
            break
        middle, above_count = (low + high) / 2, 0
        for position in range(count):
            above_count += gradients[selected[position]] > middle
        if above_count < capacity:
            high = middle
            continue
        low, above_count = middle, 0
        for position in range(count):
            selected[above_count] = selected[position]
            above_count += gradients[selected[position]] > middle
        count = above_count
    return selected[:count], low


@compiled
def gather(
    x: Array, rows: Array, bounds: Array, mean: Array, scale: Array, features: Array, out: Array, norms: Array
) -> None:
    """Copy centred, scaled ``features`` to ``out[column, regression, row]``, and their sums of squares to ``norms``."""
    for block in range(len(mean)):
        block_rows = rows[bounds[block] : bounds[block + 1]]
        last = len(block_rows) - 1
        # The padding is a multiple of 4 rows. It receives copies of the last row, and is zeroed below.
        for i in range(0, len(block_rows), 4):
            a, b = np.uintp(block_rows[i]), np.uintp(block_rows[min(i + 1, last)])
            c, d = np.uintp(block_rows[min(i + 2, last)]), np.uintp(block_rows[min(i + 3, last)])
            for column in range(len(features)):
                j = np.uintp(features[column])
                centre, factor = mean[block, j], scale[j]
                p, q, r, s = x[a, j] - centre, x[b, j] - centre, x[c, j] - centre, x[d, j] - centre
                out[column, block, np.uintp(i)], out[column, block, np.uintp(i + 1)] = p * factor, q * factor
                out[column, block, np.uintp(i + 2)], out[column, block, np.uintp(i + 3)] = r * factor, s * factor
        for column in range(len(features)):
            total, is_varying = 0.0, False
            for i in range(len(block_rows)):
                total += np.float64(out[column, block, i]) * np.float64(out[column, block, i])
                is_varying |= out[column, block, i] != out[column, block, 0]
            # Zero a feature that is constant in this block, since only the rounding error of its mean remains.
            for i in range(len(block_rows) if is_varying else 0, out.shape[2]):
                out[column, block, i] = 0
            norms[column, block] = total if is_varying else 0.0


@compiled
def extract_weights(
    weights: Array, task: int, features: Array, mean: Array, scale: Array
) -> tuple[Array, Array, float]:
    """Return ``task``'s features with nonzero weights, those weights times ``scale``, and the output at ``mean``."""
    count, offset = 0, 0.0
    for column in range(len(features)):
        count += weights[column, task] != 0
    active, values = np.empty(count, np.int64), np.empty(count)
    for column, j in enumerate(features):
        if weights[column, task] != 0:
            count -= 1
            active[count], values[count] = j, weights[column, task] * scale[j]
            offset += values[count] * mean[j]
    return active, values, offset


@compiled
def write_weights(
    weights: Array, features: Array, mean: Array, scale: Array, first_block: int, out: Array, intercept: Array
) -> None:
    """Write ``weights`` times ``scale`` to ``out[regression, feature]``, and subtract the output at ``mean``."""
    for task in range(weights.shape[1]):
        block = first_block + task
        for column, j in enumerate(features):
            if weights[column, task] != 0:
                out[block, j] = weights[column, task] * scale[j]
                intercept[block] -= out[block, j] * mean[block, j]


@compiled
def predict(x: Array, rows: Array, features: Array, weights: Array, out: Array) -> None:
    for i, row in enumerate(rows):
        total = 0.0
        for column in range(len(features)):
            total += x[row, np.uintp(features[column])] * weights[column]
        out[i] = total
