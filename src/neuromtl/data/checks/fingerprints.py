"""Connectome fingerprints, which identify a person across scans and pipelines.

Pearson correlations mostly reflect structure common to all brains, motion and preprocessing. Partial correlations
minus the cohort mean are specific to a person. A count sketch compresses them and preserves the angles between scans.
Two scans match if their sketches correlate far more than either does with other people's (the null distribution).
"""

import math
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from neuromtl.data.cache import Arrays, load_or_compute
from neuromtl.data.cohort import Basis
from neuromtl.data.large_arrays import allocate_array, is_large, split_rows
from neuromtl.data.views.connectivity import get_edge_indices, get_region_count, to_edges, to_matrices
from neuromtl.hashing import compute_digest
from neuromtl.kernels.algebra import MIN_GRAM_ROWS, map_blocks, multiply_matrices

#: A larger atlas is subsampled to this many regions, which suffices for identification.
MAX_REGION_COUNT = 200
SHRINKAGE = 0.35
#: Sketching adds noise of 1 / sqrt(SKETCH_SIZE) to a correlation, slightly more than the null SD without it.
SKETCH_SIZE = 4096
#: Fewer scans have too few pairs to estimate the null distribution.
MIN_SCAN_COUNT = 20
#: A component common to this many scans is not specific to a person.
MIN_GROUP_SIZE = 12
#: The number of principal components examined. One is common if its variance exceeds this multiple of the noise's.
COMPONENT_COUNT = 12
MIN_VARIANCE_RATIO = 2.0
#: A match exceeds this many null SDs in Fisher z, and this multiple of both scans' background correlations. Index 0
#: applies between cohorts. Index 1 applies within one, where a common scanner and pipeline raise all correlations.
Z_THRESHOLDS = (6.5, 8.0)
BACKGROUND_RATIOS = (2.0, 2.6)
#: Above the first correlation, the background is ignored. Above the second, scans match in a cohort of any size.
NEAR_COPY_CORRELATION = 0.75
COPY_CORRELATION = 0.999
#: The threshold in null SDs for two scans with equal IDs.
ID_MATCH_Z_THRESHOLD = 3.0
#: The number of nearest neighbours examined for each scan, which limits the visits detected for one person.
CANDIDATE_COUNT = 32
#: With more reference scans than this, a smaller sketch preselects the candidates.
SCREENING_THRESHOLD = 2000
SCREENING_SKETCH_SIZE = 1024
#: Padding of a sketch, so that a scan that equals the mean (as in a cohort of one) can be normalised.
MIN_NORM = 1e-2
BLOCK_ENTRIES = 1 << 22


def compute_profiles(edges: np.ndarray, basis: Basis, cache_dir: Path | None = None) -> Tensor:
    """Return ``[subject, edge]`` negated partial correlations (``partial``), arcsinh (``logarithm``) or ``edges``."""
    if basis == "partial":
        return _compute_partial_correlations(edges, cache_dir)
    return torch.from_numpy(np.arcsinh(edges) if basis == "logarithm" else edges)


@dataclass(frozen=True)
class Fingerprints:
    """Count sketches (random projections) of connectomes, for identifying people. Field names are stored keys.

    ``sketches`` is ``[scan, bucket]``: bucket sums of the edges (partial correlations, for fMRI) minus ``mean``, times
    random ``signs`` (both ``[edge]``). ``live`` is each scan's number of non-missing edges.
    """

    sketches: Tensor
    live: Tensor
    mean: Tensor
    signs: Tensor

    @classmethod
    def from_profiles(
        cls, profiles: Tensor, reference: "Fingerprints | None" = None, mean: Tensor | None = None
    ) -> Self:
        """Sketch ``[scan, edge]`` ``profiles`` minus ``mean`` (default: theirs), with ``reference``'s projection."""
        blocks = profiles.split(max(1, BLOCK_ENTRIES // 4 // profiles.shape[1]))
        if mean is None:
            total = torch.as_tensor(sum(block.float().nansum(0) for block in blocks))
            missing_counts = sum(_select_incomplete_rows(block).isnan().sum(0) for block in blocks)
            mean = total / torch.as_tensor(len(profiles) - missing_counts).clamp(min=1)
        # The signs are stored, because NumPy does not guarantee the same random stream in every release.
        random_signs = np.random.default_rng(0).choice(np.array([-1, 1], np.int8), len(mean))
        signs = reference.signs if reference else torch.from_numpy(random_signs)
        sketch_size = reference.sketches.shape[1] if reference else min(SKETCH_SIZE, len(mean))
        sketches = torch.empty(len(profiles), sketch_size, dtype=torch.result_type(profiles, mean))
        edge_counts = torch.empty(len(profiles), dtype=torch.long)
        for rows, block in zip(torch.arange(len(profiles)).split(list(map(len, blocks))), blocks, strict=True):
            sketches[rows], edge_counts[rows] = _compute_sketches(block - mean, signs, sketch_size)
        return cls(sketches, edge_counts, mean, signs)

    def __len__(self) -> int:
        return len(self.sketches)

    def remove_common_components(self, cohorts: np.ndarray) -> Self:
        """Return a copy without shared principal components and the means of ``[scan]`` ``cohorts`` of 12 or more."""
        sketches = self.sketches.to(torch.float32, copy=True)
        for label in np.unique(cohorts):
            rows = torch.from_numpy(np.flatnonzero(cohorts == label))
            if len(rows) >= MIN_GROUP_SIZE:
                mean = sketches[rows].mean(0)
                for block in split_rows(len(rows), len(mean)):
                    sketches[rows[block]] -= mean
        components = _find_common_components(replace(self, sketches=sketches).normalise_sketches()[:, :-1])
        return replace(self, sketches=sketches.addmm_(sketches @ components, components.T, alpha=-1))

    def normalise_sketches(self, rows: slice | Tensor = slice(None)) -> Tensor:
        padded = torch.nn.functional.pad(self.sketches[rows].float(), (0, 1), value=MIN_NORM)
        return padded.div_(padded.norm(dim=1, keepdim=True))

    def estimate_null_std(self) -> float:
        """Return the SD in Fisher z of correlations between different people; infinite for too few scans."""
        if len(self) < MIN_SCAN_COUNT:
            return np.inf
        sample = self.normalise_sketches(slice(None, None, max(1, len(self) // 300)))
        pairs = to_edges(sample @ sample.T).abs().numpy()
        # A quantile, so that true matches do not raise it; 90% of a normal lies within 1.645 SDs.
        return float(np.arctanh(min(np.quantile(pairs, 0.9), COPY_CORRELATION)) / 1.645)


@dataclass(frozen=True)
class Candidates:
    """Each query scan's nearest reference scans, as ``[scan, candidate]`` tensors in descending order of correlation.

    ``null_std`` is the SD in Fisher z that the pair's correlation would have by chance.
    """

    indices: Tensor
    correlations: Tensor
    null_std: Tensor

    @classmethod
    def search(cls, query: Fingerprints, reference: Fingerprints) -> Self:
        """Return each ``query`` scan's up to 32 most correlated ``reference`` scans, excluding the scan itself."""
        indices, correlations = _find_nearest_neighbours(query, reference)
        edge_counts = torch.minimum(query.live[:, None], reference.live[indices])
        return cls(
            indices, correlations, (edge_counts - 3).clamp(min=0).rsqrt().clamp(min=reference.estimate_null_std())
        )

    def compute_background(self) -> Tensor:
        """Return ``[scan]`` correlations with unrelated scans: the third highest, or the second after its visits."""
        if self.correlations.shape[1] < 3:
            return torch.zeros(len(self.correlations))
        upper = self.correlations[:, :-2]
        lower = self.correlations[:, 2:]
        is_match = (upper > (Z_THRESHOLDS[0] * self.null_std[:, :-2]).tanh()) & (upper > BACKGROUND_RATIOS[0] * lower)
        last_match = (is_match * torch.arange(is_match.shape[1])).amax(1, keepdim=True)
        return lower.gather(1, last_match)[:, 0]

    def find_matches(self, reference_background: Tensor | None, is_same_cohort: Tensor | bool = False) -> Tensor:
        """Return the ``[scan, candidate]`` mask of pairs that correlate enough to be one person.

        ``reference_background`` is each reference scan's correlation with unrelated scans; with None, a match needs
        r > 0.75. ``is_same_cohort`` selects stricter thresholds.
        """
        index = torch.as_tensor(is_same_cohort).long()
        null_threshold = (torch.tensor(Z_THRESHOLDS)[index] * self.null_std).tanh()
        threshold = torch.tensor(NEAR_COPY_CORRELATION)
        if reference_background is not None:
            background = torch.maximum(self.compute_background()[:, None], reference_background[self.indices])
            threshold = (torch.tensor(BACKGROUND_RATIOS)[index] * background).clamp(max=NEAR_COPY_CORRELATION)
        return self.correlations > torch.maximum(null_threshold, threshold).clamp(max=COPY_CORRELATION)

    def get_pairs(self, match_mask: Tensor) -> np.ndarray:
        """Return ``[pair, 2]`` query and reference scan indices where ``[scan, candidate]`` ``match_mask`` is true."""
        return torch.stack([match_mask.nonzero()[:, 0], self.indices[match_mask]], 1).numpy()


def search_cohort(
    edges: np.ndarray, basis: Basis, cohort_indices: np.ndarray, cache_dir: Path | None = None
) -> tuple[Fingerprints, Fingerprints, Candidates]:
    """Return the fingerprints of ``edges``, those without common components, and each scan's nearest other scans.

    The search compares all pairs. A large cohort's is cached, so that reading it and saving its model share one.
    """

    def compute_fingerprints() -> tuple[Fingerprints, Fingerprints, Candidates]:
        uncentred = Fingerprints.from_profiles(compute_profiles(edges, basis, cache_dir))
        centred = uncentred.remove_common_components(cohort_indices)
        return uncentred, centred, Candidates.search(centred, centred)

    def compute_arrays() -> Arrays:
        uncentred, centred, candidates = compute_fingerprints()
        tensors = {**vars(uncentred), **vars(candidates), "centred": centred.sketches}
        return {name: tensor.numpy() for name, tensor in tensors.items()}

    if cache_dir is None or not is_large(edges.nbytes):
        return compute_fingerprints()
    digest = compute_digest(np.ascontiguousarray(values).data for values in (edges, cohort_indices))
    arrays, _ = load_or_compute(cache_dir, f"fingerprints {basis} {edges.shape} {digest}", (), compute_arrays)
    tensors = {name: torch.from_numpy(values) for name, values in arrays.items()}
    uncentred = Fingerprints(*(tensors[item.name] for item in fields(Fingerprints)))
    candidates = Candidates(*(tensors[item.name] for item in fields(Candidates)))
    return uncentred, replace(uncentred, sketches=tensors["centred"]), candidates


def confirm_id_matches(query: Fingerprints, reference: Fingerprints, pairs: np.ndarray) -> np.ndarray:
    """Return the mask of the ``pairs`` (``[pair, 2]`` query and reference indices of equal IDs) that are one person.

    Equal IDs are insufficient, since many cohorts have a sub-01. A pair matches if its scans are similar, and all
    pairs match if they are similar on average.
    """
    if not len(pairs):
        return np.zeros(0, bool)
    query_rows, reference_rows = torch.from_numpy(pairs).T
    vectors = query.normalise_sketches(query_rows)
    sample = vectors @ reference.normalise_sketches(slice(None, None, max(1, len(reference) // 300))).T
    # Medians, since the sample can include the paired scan and the scan itself. 1.48 MADs are an SD.
    median = sample.median(1).values
    std = (1.48 * (sample - median[:, None]).abs().median(1).values).clamp(min=vectors.shape[1] ** -0.5)
    z_scores = (((vectors * reference.normalise_sketches(reference_rows)).sum(1) - median) / std).numpy()
    pooled_z_score = z_scores.clip(max=ID_MATCH_Z_THRESHOLD).mean() * len(pairs) ** 0.5
    return (z_scores > ID_MATCH_Z_THRESHOLD) | (pooled_z_score > ID_MATCH_Z_THRESHOLD)


def _find_common_components(vectors: Tensor) -> Tensor:
    """Return ``[dimension, component]``: the principal components of ``vectors`` above noise that many rows load on."""
    if len(vectors) < MIN_SCAN_COUNT:
        return vectors.new_zeros(vectors.shape[1], 0)
    basis = vectors[:: max(1, len(vectors) // COMPONENT_COUNT)][:COMPONENT_COUNT].T
    for _ in range(6):
        basis = torch.linalg.qr(vectors.T @ (vectors @ basis)).Q
    scores, singular_values, rotation = torch.linalg.svd(vectors @ basis, full_matrices=False)
    # The largest eigenvalue of noise alone, by the law of Marchenko and Pastur.
    noise = (1 + (len(vectors) / vectors.shape[1]) ** 0.5) ** 2
    is_common = (singular_values**2 > MIN_VARIANCE_RATIO * noise) & (1 / scores.pow(4).sum(0) >= MIN_GROUP_SIZE)
    return basis @ rotation[is_common].T


def _compute_partial_correlations(edges: np.ndarray, cache_dir: Path | None) -> Tensor:
    """Return float16 ``[subject, edge]`` negated partial correlations of up to ``MAX_REGION_COUNT`` regions."""
    atlas_size = get_region_count(edges.shape[1])
    selected = np.linspace(0, atlas_size - 1, min(atlas_size, MAX_REGION_COUNT)).round().astype(int)
    columns = slice(None) if len(selected) == atlas_size else torch.from_numpy(get_edge_indices(selected, atlas_size))

    source = torch.from_numpy(edges)
    result = torch.from_numpy(allocate_array((len(edges), math.comb(len(selected), 2)), np.float16, cache_dir))

    def invert_block(indices: Tensor) -> None:
        rows = slice(int(indices[0]), int(indices[-1]) + 1)
        block = source[rows, columns].float()
        matrices = to_matrices(block.nan_to_num(0.0).mul_(1 - SHRINKAGE))
        factors, error_codes = torch.linalg.cholesky_ex(matrices)
        # Thresholded correlations are not positive definite.
        is_indefinite = error_codes != 0
        factors[is_indefinite] = torch.eye(len(selected))
        inverses = torch.cholesky_inverse(factors).mT
        inverses[is_indefinite] = matrices[is_indefinite]
        scale = inverses.diagonal(dim1=1, dim2=2).rsqrt()
        partial = to_edges(inverses.mul_(scale[:, None]).mul_(scale[..., None]))
        # The negligible multiple of ``block`` only propagates its NaNs.
        result[rows] = partial.add_(block, alpha=1e-30).half()

    list(map_blocks(invert_block, torch.arange(len(edges)), len(selected)))
    return result


def _compute_sketches(residuals: Tensor, signs: Tensor, sketch_size: int) -> tuple[Tensor, Tensor]:
    """Return ``[scan, sketch_size]`` count sketches of row-centred ``residuals``, and each scan's non-NaN count."""
    edge_counts = torch.full((len(residuals),), residuals.shape[1])
    edge_counts[residuals.sum(1).isnan()] = (~_select_incomplete_rows(residuals).isnan()).sum(1)
    residuals -= (residuals.nansum(1) / edge_counts.clamp(min=1))[:, None]
    return _sum_buckets(residuals.nan_to_num_(0.0).mul_(signs), sketch_size), edge_counts


def _select_incomplete_rows(values: Tensor) -> Tensor:
    # A sum finds the few rows with a NaN many times faster than an element-wise test.
    return values[values.sum(1, dtype=torch.float32).isnan()]


def _sum_buckets(values: Tensor, size: int) -> Tensor:
    complete_count = values.shape[1] - values.shape[1] % size
    sums = values[:, :complete_count].unflatten(1, (-1, size)).sum(1)
    sums[:, : values.shape[1] - complete_count] += values[:, complete_count:]
    return sums


def _find_nearest_neighbours(query: Fingerprints, reference: Fingerprints) -> tuple[Tensor, Tensor]:
    """Return the indices and correlations, both ``[query scan, candidate]``, of the nearest ``reference`` scans."""
    count = min(CANDIDATE_COUNT, len(reference) - (query is reference))
    references = reference.normalise_sketches()
    queries = references if query is reference else query.normalise_sketches()
    is_screened = len(reference) > SCREENING_THRESHOLD and references.shape[1] > 2 * SCREENING_SKETCH_SIZE
    left, right = queries, references
    if is_screened:
        right = _sum_buckets(references, SCREENING_SKETCH_SIZE)
        left = right if query is reference else _sum_buckets(queries, SCREENING_SKETCH_SIZE)
    blocks = []
    for rows in torch.arange(len(query)).split(max(MIN_GRAM_ROWS, BLOCK_ENTRIES // len(reference))):
        scores = multiply_matrices(left[rows], right.T)
        if query is reference:
            scores[torch.arange(len(rows)), rows] = -torch.inf
        values, nearest = scores.topk(count)
        if is_screened:
            values = torch.stack([references[top] @ queries[row] for row, top in zip(rows, nearest, strict=True)])
            values, order = values.sort(descending=True)
            nearest = nearest.gather(1, order)
        blocks.append((nearest, values))
    indices, correlations = zip(*blocks, strict=True)
    return torch.cat(indices), torch.cat(correlations)
