"""Windows of equal length, cut from time series that differ in length."""

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from neuromtl.data.series import Series

#: By default, this fraction of the training subjects' series is shorter than a window.
WINDOW_QUANTILE = 0.1


def select_window_length(lengths: np.ndarray) -> int:
    """Return the default number of volumes in a window, from the ``lengths`` of the training subjects' series."""
    return int(np.quantile(lengths, WINDOW_QUANTILE, method="lower"))


def compute_window_indices(lengths: Tensor, positions: Tensor, steps: Tensor) -> Tensor:
    """Return the ``[..., volume]`` indices of windows at ``positions``, from 0 to 1, in series of ``lengths``.

    ``steps`` is the range of the window length. A shorter series repeats to fill the window.
    """
    last_offsets = (lengths - len(steps)).clamp(min=0)
    offsets = (positions * (last_offsets + 1)).long().minimum(last_offsets)
    return (offsets[..., None] + steps) % lengths[..., None]


class SeriesWindows(TensorDataset):
    """Pairs of a subject's windows of ``length`` volumes and its row of ``targets``.

    The key ``(index, position)`` gives one ``[volume, region]`` window. A plain index gives the fewest evenly spaced
    windows that cover the series, as ``[window, volume, region]``, padded with NaN to the longest series' count.
    """

    def __init__(self, series: Series, targets: Tensor, length: int) -> None:
        super().__init__(torch.arange(len(series)), targets)
        self.series = series
        self.steps = torch.arange(length)
        self.window_counts = -(-series.lengths // length)

    def __getitem__(self, index: int | tuple[int, Tensor]) -> tuple[Tensor, Tensor]:
        if isinstance(index, tuple):
            return self._read_windows(*index), self.tensors[1][index[0]]
        count = int(self.window_counts[index])
        windows = torch.full((int(self.window_counts.max()), len(self.steps), self.series.region_count), torch.nan)
        windows[:count] = self._read_windows(index, torch.arange(count).double() / max(1, count - 1))
        return windows, self.tensors[1][index]

    def _read_windows(self, index: int, positions: Tensor) -> Tensor:
        (values,) = self.series.read_subjects(np.array([index]))
        volumes = compute_window_indices(torch.tensor(len(values)), positions, self.steps)
        return torch.from_numpy(values[volumes.numpy()])
