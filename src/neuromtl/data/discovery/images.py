"""Extraction of regional time series from preprocessed NIfTI images, with nilearn."""

import math
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from neuromtl.data.discovery import sidecars
from neuromtl.data.readers.formats import CENSORED_REASON, MIN_VOLUMES, Scan, create_series_scan
from neuromtl.data.readers.limits import MAX_ARRAY_BYTES, check_bytes
from neuromtl.data.readers.scan_sources import ScanSource
from neuromtl.errors import InputError, UnusableScanError

Confounds = Literal["auto", "none", "simple", "scrubbing", "compcor"]


def find_confounds_file(image: Path) -> Path | None:
    return sidecars.find_sidecar(image, *sidecars.CONFOUNDS)


def find_motion_table(image: Path, censor_motion: float | None) -> Path | None:
    """Return the path of fMRIPrep's confounds, else of any motion table if ``censor_motion`` is set, else None."""
    return find_confounds_file(image) or (sidecars.find_sidecar(image, *sidecars.MOTION) if censor_motion else None)


@dataclass(frozen=True)
class ImageSeries:
    """Reader of a 4-D NIfTI image as ``atlas`` region means, denoised with the nilearn strategy ``confounds``.

    Volumes with a framewise displacement above ``censor_motion`` mm are dropped before the confound regression.
    """

    atlas: Path
    confounds: Confounds
    censor_motion: float | None = None

    def read(self, source: ScanSource) -> Scan:
        import nibabel
        from nibabel.filebasedimages import ImageFileError
        from nibabel.spatialimages import HeaderDataError

        path = source.path
        try:
            image = nibabel.load(path)
            if not isinstance(image, nibabel.Nifti1Image) or image.ndim != 4:
                raise InputError(
                    f"{path} is not a 4-D NIfTI image: it is a {type(image).__name__} of shape "
                    f"{getattr(image, 'shape', ())}. Restrict data.files to the preprocessed BOLD runs."
                )
            check_bytes(path, 4 * math.prod(image.shape), MAX_ARRAY_BYTES, "Extract its regional time series first.")
            series, labels = self._extract_series(path, image)
        except InputError:
            raise
        except (OSError, EOFError, ValueError, TypeError, zlib.error, ImageFileError, HeaderDataError) as error:
            raise InputError(
                f"Cannot extract the regions of {self.atlas} from {path} ({error}). Check that both are complete NIfTI "
                "images in the same space."
            ) from None
        repetition_time = sidecars.read_metadata(path).repetition_time
        if math.isnan(repetition_time):
            unit = {"sec": 1, "msec": 1e-3}.get(image.header.get_xyzt_units()[1], math.nan)
            repetition_time = float(image.header.get_zooms()[3]) * unit
        motion = sidecars.read_mean_displacement(find_motion_table(path, self.censor_motion))
        return replace(
            create_series_scan(source, series, labels), motion=motion, minutes=len(series) * repetition_time / 60
        )

    def _extract_series(self, path: Path, image: Any) -> tuple[np.ndarray, tuple[str, ...]]:
        from nilearn import signal
        from nilearn.image import get_data, load_img
        from nilearn.maskers import NiftiLabelsMasker

        atlas = load_img(self.atlas)
        labels = [int(label) for label in np.unique(get_data(atlas)) if label]
        masker = NiftiLabelsMasker(atlas, standardize=None, reports=False)
        means = masker.fit_transform(image).astype(float)
        # Detected before confound regression, which would turn a constant region into rounding noise.
        constant_mask = np.ptp(means, axis=0) == 0
        low_motion_indices = self._select_low_motion_volumes(path, len(means))
        if self.confounds == "none":
            means = means if low_motion_indices is None else means[low_motion_indices]
        else:
            confounds, indices = self._load_confounds(path)
            if low_motion_indices is not None:
                indices = low_motion_indices if indices is None else np.intersect1d(indices, low_motion_indices)
            regressors = np.asarray(confounds, float)[slice(None) if indices is None else indices]
            if len(regressors) < MIN_VOLUMES:
                raise UnusableScanError(path, CENSORED_REASON)
            if len(regressors) - np.linalg.matrix_rank(regressors - regressors.mean(0)) < MIN_VOLUMES:
                raise UnusableScanError(path, "no degrees of freedom are left after its confounds")
            means = signal.clean(means, confounds=confounds, sample_mask=indices, detrend=False, standardize=None)
        means[:, constant_mask] = np.nan
        # A region that is too small for the image's grid, or outside it, has no column and stays NaN.
        series = np.full((len(means), len(labels)), np.nan)
        extracted_labels = [int(label) for label in masker.region_ids_.values() if label]
        series[:, np.searchsorted(labels, extracted_labels)] = means
        return series, tuple(map(str, labels))

    def _select_low_motion_volumes(self, path: Path, volume_count: int) -> np.ndarray | None:
        if not self.censor_motion:
            return None
        motion_path = find_motion_table(path, self.censor_motion)
        keep_mask = sidecars.select_low_motion_volumes(path, motion_path, self.censor_motion, volume_count)
        if keep_mask.sum() < MIN_VOLUMES:
            raise UnusableScanError(path, CENSORED_REASON)
        return np.flatnonzero(keep_mask)

    def _load_confounds(self, path: Path) -> tuple[Any, Any]:
        from nilearn.interfaces.fmriprep import load_confounds_strategy

        try:
            return load_confounds_strategy(str(path), denoise_strategy=self.confounds)
        except (ValueError, KeyError) as error:
            raise InputError(
                f"Cannot load the fMRIPrep confounds of {path} ({error}). Put them in its directory, or set "
                "data.confounds=none if the images are already denoised."
            ) from None
