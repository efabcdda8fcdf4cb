"""A network's input for given subjects: feature vectors, matrices, or windows of time series.

Inputs are assembled one minibatch at a time, so no fit holds a copy of all its matrices or series.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, Protocol

import torch
from torch import Tensor

from neuromtl.data.series import Series
from neuromtl.data.series_windows import compute_window_indices
from neuromtl.data.views.connectivity import to_matrices
from neuromtl.fits import State

InputKind = Literal["vector", "matrix", "series"]
ALL_FITS = slice(None)
#: The number of training subjects whose windows are summed into one probe.
PROBE_SUBJECT_COUNT = 4


class Inputs(Protocol):
    """The inputs of several fits. ``rows`` holds ``[fit, row]`` subject indices, and results start with those axes."""

    #: Whether ``read`` runs on the training device alone, as a CUDA graph requires.
    is_on_device: bool

    def read(self, rows: Tensor, positions: Tensor, fits: slice = ALL_FITS) -> Tensor:
        """Return the training inputs of ``fits``. ``positions``, from 0 to 1, locate a window in each series."""

    def iterate_windows(self, rows: Tensor) -> Iterator[tuple[Tensor, Tensor | float]]:
        """Yield test inputs, each with the ``[fit, row, 1]`` weight of its outputs in the subject's prediction."""


def format_features(x: Tensor, kind: InputKind) -> Tensor:
    """Return ``x`` ``[..., feature]`` as it is, or as ``[..., region, region]`` with a zero diagonal for ``matrix``."""
    return to_matrices(x, 0.0) if kind == "matrix" else x


class FeatureInputs:
    """Rows of ``matrices[fit]``, ``[subject, feature]``, standardised by any ``mean`` and ``scale`` in ``states``."""

    is_on_device = True

    def __init__(self, matrices: Sequence[Tensor], states: Sequence[State], kind: InputKind) -> None:
        distinct = {id(x): x for x in matrices}
        self.x = matrices[0] if len(distinct) == 1 else torch.cat(list(distinct.values()))
        offsets = {key: index * len(matrices[0]) for index, key in enumerate(distinct)}
        self.offsets = torch.tensor([[offsets[id(x)]] for x in matrices], device=self.x.device)
        self.kind = kind
        self.scales = [
            torch.stack([state[name].to(self.x) for state in states])[:, None]
            for name in ("mean", "scale")
            if name in states[0]
        ]

    def read(self, rows: Tensor, positions: Tensor, fits: slice = ALL_FITS) -> Tensor:
        x = self.x.index_select(0, (rows + self.offsets[fits]).flatten()).unflatten(0, rows.shape)
        if self.scales:
            x = (x - self.scales[0][fits]) / self.scales[1][fits]
        return format_features(x, self.kind)

    def iterate_windows(self, rows: Tensor) -> Iterator[tuple[Tensor, float]]:
        yield self.read(rows, rows), 1.0


class SeriesInputs:
    """Windows of ``length`` volumes, with the device and dtype of ``like``. A shorter series repeats to fill one.

    The series are copied to a GPU if they take under ``max_device_bytes``, and otherwise stay in the cache file.
    """

    def __init__(self, series: Series, length: int, like: Tensor, max_device_bytes: float = 0) -> None:
        self.values = torch.from_numpy(series.values)
        if self.values.nbytes < max_device_bytes:
            self.values = self.values.to(like.device)
        device = self.values.device
        self.is_on_device = device == like.device
        self.starts = torch.tensor(series.starts, device=device)
        self.lengths = torch.tensor(series.lengths, device=device)
        self.columns = None if series.columns is None else torch.tensor(series.columns, device=device)
        self.steps = torch.arange(length, device=device)
        self.like = like.new_empty(0)

    def read(self, rows: Tensor, positions: Tensor, fits: slice = ALL_FITS) -> Tensor:
        rows = rows.to(self.values.device)
        indices = compute_window_indices(self.lengths[rows], positions.to(rows.device), self.steps)
        volumes = self.starts[rows][..., None] + indices
        x = self.values.index_select(0, volumes.flatten()).unflatten(0, volumes.shape)
        if self.columns is not None:
            x = x[..., self.columns] * (self.columns >= 0)
        return x.to(self.like)

    def iterate_windows(self, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the fewest evenly spaced windows that cover each series."""
        counts = (self.lengths[rows.to(self.values.device)].double() / len(self.steps)).ceil()
        for index in range(int(counts.max())):
            weights = (index < counts) / counts
            yield self.read(rows, index / (counts - 1).clamp(min=1)), weights.to(self.like)[..., None]

    def create_probes(self, rows: Tensor, pool: Tensor, generator: torch.Generator) -> Tensor:
        """Return surrogates for new subjects, one for each of ``rows``: sums of windows of subjects in ``pool``.

        Such a sum has the cohort's typical correlations, and resembles no single training subject.
        """
        shape = (PROBE_SUBJECT_COUNT - 1, len(rows))
        subjects = torch.cat([rows[None], pool[torch.randint(len(pool), shape, generator=generator)]])
        positions = torch.rand(subjects.shape, generator=generator, dtype=torch.float64)
        total = self.read(subjects[0], positions[0])
        for index in range(1, PROBE_SUBJECT_COUNT):
            # A shift keeps two windows of one subject from adding up coherently.
            shift = index * len(self.steps) // PROBE_SUBJECT_COUNT
            total += self.read(subjects[index], positions[index]).roll(shift, 1)
        return total.div_(PROBE_SUBJECT_COUNT**0.5)


def compute_outputs(network: Callable[[Tensor], Tensor], inputs: Inputs, rows: Tensor, block_size: int) -> Tensor:
    """Return the ``[fit, row, task]`` outputs of ``network``, which takes ``[fit, row, ...]``, in blocks of rows."""
    blocks = []
    for block in rows.split(max(2, block_size), 1):
        # A network that calls squeeze() would drop the axis of a single subject.
        padded = block.expand(-1, 2) if block.shape[1] == 1 else block
        outputs = [network(x) * weight for x, weight in inputs.iterate_windows(padded)]
        blocks.append(sum(outputs[1:], outputs[0])[:, : block.shape[1]])
    return torch.cat(blocks, 1)
