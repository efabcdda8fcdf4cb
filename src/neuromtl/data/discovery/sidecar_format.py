"""The format that reads a scan together with its sidecars: motion, duration and censored volumes."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from neuromtl.data.discovery import sidecars
from neuromtl.data.readers.formats import CENSORED_REASON, MIN_VOLUMES, Format, Scan
from neuromtl.data.readers.scan_sources import ScanSource
from neuromtl.errors import InputError, UnusableScanError


@dataclass(frozen=True)
class SidecarFormat:
    """Reader that wraps ``scan_format``, adds motion and duration from sidecar files, and drops censored volumes.

    Attributes:
        is_pipeline_output: whether ``_outliers.tsv`` and the motion table are known to be XCP-D's or C-PAC's.
            Otherwise only JSON sidecars are read, and the motion table if ``censor_motion`` needs it.
        censor_motion: the highest framewise displacement of a retained volume, in mm.
    """

    scan_format: Format
    is_pipeline_output: bool
    censor_motion: float | None = None

    def find_sidecars(self, path: Path) -> tuple[Path, ...]:
        """Return the existing censoring table, motion table and JSON sidecars that are read with the scan ``path``."""
        return (*filter(None, self._find_tables(path)), *sidecars.find_json_sidecars(path))

    def read(self, source: ScanSource) -> Scan:
        path = source.path
        outliers_path, motion_path = self._find_tables(path)
        inlier_mask = None
        if outliers_path:
            flags = sidecars.read_table(outliers_path).decode_column(sidecars.DISPLACEMENT, {"0": 0, "1": 1})
            inlier_mask = flags != 1
            if inlier_mask.sum() < MIN_VOLUMES:
                raise UnusableScanError(path, CENSORED_REASON)
        scan = self.scan_format.read(source)
        metadata = sidecars.read_metadata(path)
        repetition_time = metadata.repetition_time
        if scan.is_series:
            if math.isnan(repetition_time):
                repetition_time = 60 * scan.minutes / len(scan.values)
            scan = self._drop_censored_volumes(path, scan, inlier_mask)
            volume_count: float = len(scan.values)
        elif self.censor_motion:
            raise InputError(
                f"data.censor_motion={self.censor_motion:g} needs time series, but {path} is a connectivity "
                f"matrix. Set data.files to the series, or {sidecars.DISABLE_CENSORING}."
            )
        else:
            volume_count = metadata.volume_count if inlier_mask is None else int(inlier_mask.sum())
        motion = sidecars.read_mean_displacement(motion_path)
        if math.isnan(motion):
            motion = metadata.motion
        return replace(scan, motion=motion, minutes=volume_count * repetition_time / 60)

    def _find_tables(self, path: Path) -> tuple[Path | None, Path | None]:
        outliers_path = motion_path = None
        if self.is_pipeline_output:
            outliers_path = sidecars.find_sidecar(path, sidecars.OUTLIERS)
            motion_path = sidecars.find_sidecar(path, *sidecars.MOTION)
        if self.censor_motion and not motion_path:
            motion_path = sidecars.find_sidecar(path, *sidecars.CONFOUNDS, *sidecars.MOTION)
        return outliers_path, motion_path

    def _drop_censored_volumes(self, path: Path, scan: Scan, inlier_mask: np.ndarray | None) -> Scan:
        """Return ``scan`` without XCP-D's outliers, which its abcd and hbcd modes keep, and high-motion volumes."""
        if inlier_mask is None and not self.censor_motion:
            return scan
        outliers_path, motion_path = self._find_tables(path)
        volume_mask = scan.volume_mask
        if volume_mask is None:
            volume_mask = np.ones(len(scan.values), bool)
        if inlier_mask is None:
            inlier_mask = np.ones(len(volume_mask), bool)
        # One entry for each row of the per-volume tables.
        keep_mask = inlier_mask
        if self.censor_motion:
            keep_mask = keep_mask & sidecars.select_low_motion_volumes(
                path, motion_path, self.censor_motion, len(inlier_mask)
            )
        if len(volume_mask) == inlier_mask.sum():
            keep_mask = keep_mask[inlier_mask]
        elif len(volume_mask) != len(inlier_mask):
            raise InputError(
                f"{path} has {len(volume_mask)} volumes, but {outliers_path} lists {len(inlier_mask)} and keeps "
                f"{inlier_mask.sum()}. Check that both are from one run of the pipeline, or set data.layout=matrices."
            )
        keep_mask = keep_mask[volume_mask]
        if keep_mask.all():
            return scan
        if keep_mask.sum() < MIN_VOLUMES:
            raise UnusableScanError(path, CENSORED_REASON)
        return replace(scan, values=scan.values[keep_mask], volume_mask=None)
