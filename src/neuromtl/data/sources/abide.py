"""ABIDE I as the Preprocessed Connectomes Project publishes it, in nilearn's layout."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
from filelock import FileLock

from neuromtl.configs import read_default
from neuromtl.data.assembly.cohort_reader import list_files, read_cohort
from neuromtl.data.assembly.connectomes import ExpectedRegions
from neuromtl.data.assembly.targets import ListedSource
from neuromtl.data.cohort import Cohort, Locations
from neuromtl.data.discovery.derivatives import ScanSelection
from neuromtl.data.participants.records import Participants
from neuromtl.data.participants.tables import Table
from neuromtl.data.readers.formats import TextSeries
from neuromtl.data.readers.scan_sources import FileSource, ScanFile
from neuromtl.data.regions.atlas import Regions
from neuromtl.data.regions.atlas_files import attach_image
from neuromtl.data.sources.inputs import MultiInputSource
from neuromtl.errors import InputError
from neuromtl.tasks import Task

DIRECTORY_NAME = "ABIDE_pcp"
TABLE = "Phenotypic_V1_0b_preprocessed1.csv"
ATLAS_TABLE = "CC200_ROI_labels.csv"
NO_FILE_ID = "no_filename"
LOCK = ".download.lock"
RESOURCES = "https://fcp-indi.s3.amazonaws.com/data/Projects/ABIDE_Initiative/Resources"


class Abide(ListedSource, MultiInputSource):
    """Autism against controls (task ``asd``), from the C-PAC pipeline's time series."""

    name: ClassVar[str] = "abide"
    scan_keys: ClassVar[tuple[str, ...]] = ("atlas", "band_pass", "global_signal_regression")

    atlas: Literal["cc200", "cc400", "aal", "dosenbach160", "ez", "ho", "tt"] = read_default("data/abide", "atlas")
    band_pass: bool = read_default("data/abide", "band_pass")
    global_signal_regression: bool = read_default("data/abide", "global_signal_regression")
    download: Literal["auto", "complete", "never"] = read_default("data/abide", "download")

    def prepare_input(self, locations: Locations) -> None:
        root = locations.data_root / DIRECTORY_NAME
        if self.download == "never":
            return
        is_incomplete = self._is_series_missing(root) or self._is_atlas_missing(root)
        if is_incomplete:
            self._download_with_lock(root)
        if (is_incomplete or self.download == "complete") and not self._get_image_path(root).exists():
            # A study runs without the image.
            with suppress(OSError, ValueError), FileLock(root / LOCK):
                _fetch_atlas_file(root, self._get_image_path(root).name)

    def _download_with_lock(self, root: Path) -> None:
        try:
            root.mkdir(parents=True, exist_ok=True)
            with FileLock(root / LOCK):
                self._download_missing(root)
        # Errors of the requests library are OSErrors; nilearn raises ValueError for a read-only directory.
        except (OSError, ValueError) as error:
            raise InputError(
                f"Could not download ABIDE into {root} ({error}). Run again to resume, or set data_root to a directory "
                f"that holds {DIRECTORY_NAME}/ with its series and {ATLAS_TABLE} from {RESOURCES}/."
            ) from None

    def load_input(self, locations: Locations, predicting: bool) -> Cohort:
        root = locations.data_root / DIRECTORY_NAME
        paths = self._list_series(root)
        if not paths:
            raise InputError(
                f"No ABIDE series (*_rois_{self.atlas}.1D) in {self._get_series_directory(root)}. Set data_root to the "
                f"directory that holds {DIRECTORY_NAME}/, or set download=auto to download them."
            )
        table = Table.read(root / TABLE, ",")
        participants = Participants(
            table,
            ids=table.parse_ids("SUB_ID"),
            targets={Task("asd", "binary", "DX_GROUP"): table.decode_column("DX_GROUP", {"1": 1, "2": 0})},
            metadata={
                "site": table.parse_labels("SITE_ID"),
                "age": table.parse_numbers("AGE_AT_SCAN"),
                "sex": table.decode_column("SEX", {"1": 1, "2": 0}),
                "motion": table.parse_numbers("func_mean_fd"),
            },
            columns={"site": "SITE_ID", "age": "AGE_AT_SCAN", "sex": "SEX", "motion": "func_mean_fd"},
            excluded={
                row: "no scan published" for row, name in enumerate(table.get_cells("FILE_ID")) if name == NO_FILE_ID
            },
        )
        # A file is <site>_<SUB_ID>_rois_<atlas>.1D, and a site's name may hold digits too.
        files = [ScanFile(FileSource(path), path.name.rpartition("_rois_")[0].rpartition("_")[2]) for path in paths]
        atlas = _read_atlas(root / ATLAS_TABLE) if self.atlas == "cc200" else None
        notes = []

        def create_regions(labels: Sequence[str]) -> Regions:
            base_regions = atlas or Regions.from_labels(f"abide-{self.atlas}", labels)
            image = self._get_image_path(root)
            try:
                return attach_image(base_regions, image if image.exists() else None)
            except InputError as error:
                notes.append(f"The atlas image is not used. {error}")
                return base_regions

        participants = self.apply_query_and_tasks(participants, predicting)
        outputs = ScanSelection(files, TextSeries(prefix="#"))
        expected = ExpectedRegions(atlas.keys, str(root / ATLAS_TABLE)) if atlas else None
        cohort = read_cohort(self.name, self, participants, outputs, create_regions, locations.cache_dir, expected)
        return cohort.add_notes(*dict.fromkeys(notes))

    def _get_image_path(self, root: Path) -> Path:
        return root / f"{self.atlas.replace('dosenbach', 'dos')}_roi_atlas.nii.gz"

    def _get_series_directory(self, root: Path) -> Path:
        filtering = "filt" if self.band_pass else "nofilt"
        return root / "cpac" / f"{filtering}_{'global' if self.global_signal_regression else 'noglobal'}"

    def _list_series(self, root: Path) -> list[Path]:
        return list_files(self._get_series_directory(root), f"*_rois_{self.atlas}.1D")

    def _get_marker_path(self, root: Path) -> Path:
        """Return the path of a file that exists during a download, and so marks an interrupted one."""
        return root / f".unfinished-{self._get_series_directory(root).name}-{self.atlas}"

    def _is_series_missing(self, root: Path) -> bool:
        present = {path.name.rpartition("_rois_")[0] for path in self._list_series(root)}
        if not present or not (root / TABLE).exists() or self._get_marker_path(root).exists():
            return True
        if self.download != "complete":
            return False
        return bool(set(Table.read(root / TABLE, ",").get_cells("FILE_ID")) - present - {NO_FILE_ID})

    def _is_atlas_missing(self, root: Path) -> bool:
        return self.atlas == "cc200" and not (root / ATLAS_TABLE).exists()

    def _download_missing(self, root: Path) -> None:
        from nilearn import datasets

        # Checked again under the lock, since another job may have finished the download meanwhile.
        if self._is_atlas_missing(root):
            _fetch_atlas_file(root, ATLAS_TABLE)
        if self._is_series_missing(root):
            self._get_marker_path(root).touch()
            datasets.fetch_abide_pcp(
                data_dir=root.parent,
                pipeline="cpac",
                derivatives=[f"rois_{self.atlas}"],
                band_pass_filtering=self.band_pass,
                global_signal_regression=self.global_signal_regression,
                quality_checked=False,
            )
            self._get_marker_path(root).unlink()


def _fetch_atlas_file(root: Path, name: str) -> None:
    """Download the atlas file ``name``, for which nilearn has no public fetcher, into ``root``."""
    from nilearn.datasets import _utils

    _utils.fetch_files(root, [(name, f"{RESOURCES}/{name}", {})], verbose=0)


def _read_atlas(path: Path) -> Regions:
    table = Table.read(path, ",")
    centres = []
    for cell, location in zip(table.get_cells("center of mass"), table.locations, strict=True):
        if not (centre := re.fullmatch(r"\(" + ";".join([r"(-?\d+\.?\d*)"] * 3) + r"\)", cell)):
            raise InputError(f"{location}: {cell!r} is not a centre (x;y;z). Delete the file to download it again.")
        centres.append(centre.groups())
    # Each cell lists the structures that a region overlaps, largest first. AAL adds the cerebellum.
    anatomy = [
        next((name for name in re.findall(r'"([^"]+)"', cortex + aal) if name != "None"), "").replace(";", ",")
        for cortex, aal in zip(table.get_cells("Harvard-Oxford"), table.get_cells("AAL"), strict=True)
    ]
    return Regions.from_labels("abide-cc200", table.parse_ids("ROI number"), anatomy, np.array(centres, float))
