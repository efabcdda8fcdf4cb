"""Views of a time series other than its Pearson correlations."""

import torch
from torch import Tensor

from neuromtl.data.views.connectivity import compute_pearson_edges

SCALED_VOLUMES = "scaled_volumes"
AUTOCORRELATION = "autocorrelation"
AMPLITUDE = "amplitude"
#: If the regions' log SDs deviate less than this, the series was standardised, possibly before censoring.
MIN_AMPLITUDE_STD = 0.12
#: The lower bound of a volume's norm, as a fraction of the median, so that a zero-filled volume stays small.
MIN_NORM_FRACTION = 0.5


def compute_series_views(series: Tensor) -> dict[str, Tensor]:
    """Return three summaries of a ``[volume, region]`` series by name, NaN at dead regions.

    ``scaled_volumes`` is the ``[edge]`` correlations of unit-norm volumes, which limits motion and global signal.
    ``autocorrelation`` is ``[region]``, at lag 1. ``amplitude`` is the ``[region]`` log SD minus its median, or all
    NaN if the series is standardised.
    """
    dead_mask = ~(series.amax(0) > series.amin(0))
    centred = series - series.mean(0)
    region_norms = centred.norm(dim=0).masked_fill_(dead_mask, torch.nan)
    z = centred.div_(region_norms).float().masked_fill_(dead_mask, 0.0)
    volume_norms = z.norm(dim=1, keepdim=True)
    amplitude = region_norms.log().float()
    amplitude -= amplitude.nanmedian()
    has_amplitude = amplitude.square().nanmean() > MIN_AMPLITUDE_STD**2
    min_norm = max(MIN_NORM_FRACTION * float(volume_norms.median()), 1e-12)
    return {
        SCALED_VOLUMES: compute_pearson_edges(z / volume_norms.clamp(min=min_norm)),
        AUTOCORRELATION: (z[1:] * z[:-1]).sum(0).masked_fill_(dead_mask, torch.nan),
        AMPLITUDE: amplitude if has_amplitude else amplitude.fill_(torch.nan),
    }
