"""ADHD-200: the Athena pipeline's CC200 time series, or the matrices published from them."""

import re
from functools import partial
from pathlib import Path
from typing import ClassVar, Literal

from neuromtl.configs import read_default
from neuromtl.data.assembly.cohort_reader import list_files, read_cohort
from neuromtl.data.assembly.connectomes import ExpectedRegions
from neuromtl.data.assembly.region_naming import RegionKeys
from neuromtl.data.assembly.targets import ListedSource
from neuromtl.data.checks.quality import Quality
from neuromtl.data.cohort import Cohort, Locations
from neuromtl.data.discovery.derivatives import ScanSelection
from neuromtl.data.participants.records import Participants
from neuromtl.data.participants.tables import Table
from neuromtl.data.readers.blocks import create_numeric_labels
from neuromtl.data.readers.formats import TextMatrix, TextSeries
from neuromtl.data.readers.scan_sources import FileSource, ScanFile
from neuromtl.data.readers.text import parse_numbers, read_text
from neuromtl.data.regions.atlas import Regions
from neuromtl.data.regions.atlas_files import attach_image
from neuromtl.errors import InputError
from neuromtl.tasks import Task

DIRECTORY_NAME = "ADHD200"
SERIES_DIRECTORY = "ADHD200_CC200_TCs_filtfix"
TEST_DIRECTORY = "ADHD200_CC200_TCs_TestRelease"
TABLE = "adhd200_preprocessed_phenotypics.tsv"
ATLAS = "athena-cc200"
ATLAS_IMAGE = "ADHD200_parcellate_200.nii.gz"
MATRIX_SUFFIX = "_connectivity_matrix_file.txt"
CENTRES_SUFFIX = "_region_xyz_centers_file.txt"
NAMES_SUFFIX = "_region_names_full_file.txt"
NITRC = "https://www.nitrc.org/frs/?group_id=383"

LABELS = tuple(str(n) for n in range(1, 201) if n not in {2, 5, 11, 25, 34, 68, 82, 95, 126, 191})
SITES = dict(
    zip(
        create_numeric_labels(8),
        ("Peking", "Brown", "KKI", "NeuroIMAGE", "NYU", "OHSU", "Pittsburgh", "WashU"),
        strict=True,
    )
)
RUN = re.compile(r"s(f?)nwmrda(\d+)_session_(\d+)_rest_(\d+)_cc200_TCs\.1D")


class Adhd200(ListedSource, Quality, RegionKeys):
    """ADHD of any subtype against controls (task ``adhd``)."""

    name: ClassVar[str] = "adhd200"

    layout: Literal["auto", "series", "matrices"] = read_default("data/adhd200", "layout")
    band_pass: bool = read_default("data/adhd200", "band_pass")

    def prepare(self, locations: Locations) -> None:
        """Raise InputError unless the scans are under ``data_root``. They need a login, so are never downloaded."""
        self._find_scans(locations.data_root / DIRECTORY_NAME)

    def load(self, locations: Locations, predicting: bool = False) -> Cohort:
        root = locations.data_root / DIRECTORY_NAME
        layout, paths = self._find_scans(root)
        participants = self.apply_query_and_tasks(_read_participants(root), predicting)
        read = partial(read_cohort, self.name, self, participants, cache_dir=locations.cache_dir)
        if layout == "matrices":
            files = [
                ScanFile(FileSource(path), path.name.removesuffix(MATRIX_SUFFIX).rpartition("_")[2]) for path in paths
            ]
            atlas, origin = _read_matrix_atlas(paths)
            expected = ExpectedRegions(atlas.keys, str(origin))
            return self.apply_region_names(read(ScanSelection(files, TextMatrix()), lambda _: atlas, expected=expected))
        image = next(iter(list_files(root, f"**/{ATLAS_IMAGE}")), None)
        outputs = ScanSelection(
            list(filter(None, map(self._parse_run, paths))), TextSeries(prefix="Mean_", skip_columns=2)
        )
        return self.apply_region_names(
            read(outputs, lambda labels: attach_image(Regions.from_labels(ATLAS, labels), image))
        )

    def _find_scans(self, root: Path) -> tuple[str, list[Path]]:
        patterns = {
            "series": [f"{directory}/*/*/*_cc200_TCs.1D" for directory in (SERIES_DIRECTORY, TEST_DIRECTORY)],
            "matrices": [f"*{MATRIX_SUFFIX}", f"*/*{MATRIX_SUFFIX}"],
        }
        paths_by_layout = {
            layout: paths
            for layout, globs in patterns.items()
            if self.layout in ("auto", layout)
            and (paths := [path for glob in globs for path in list_files(root, glob)])
        }
        if len(paths_by_layout) > 1:
            raise InputError(
                f"{root} holds both time series and matrices. Choose with layout=series or layout=matrices "
                "(data.layout, or data.adhd200.layout beside ABIDE)."
            )
        if not paths_by_layout:
            raise InputError(
                f"No ADHD-200 {'scans' if self.layout == 'auto' else self.layout} in {root}. From {NITRC}, "
                f"download the Athena CC200 time courses, the atlas {ATLAS_IMAGE} and the table {TABLE}, "
                f"and unpack them there, so that the series are in {root / SERIES_DIRECTORY}. Published "
                f"matrices (*{MATRIX_SUFFIX}) may go in {root / 'ADHD200_CC200'} instead. If they are elsewhere, "
                "set data_root."
            )
        if "matrices" in paths_by_layout and not self.band_pass:
            raise InputError(
                f"data.band_pass=false needs ADHD-200's time series, not its published matrices in {root}. Download "
                "the series, or set data.band_pass=true (data.adhd200.band_pass beside ABIDE)."
            )
        return paths_by_layout.popitem()

    def _parse_run(self, path: Path) -> ScanFile | None:
        """Return ``path`` with the subject, session and run in its name; None if it does not match ``band_pass``."""
        if not (run := RUN.fullmatch(path.name)):
            return ScanFile(
                FileSource(path), path.parent.name, exclusion_reason="the name gives no session, run or filtering"
            )
        if bool(run[1]) != self.band_pass:
            return None
        return ScanFile(FileSource(path), run[2], session=int(run[3]), run=int(run[4]))


def _read_participants(root: Path) -> Participants:
    if paths := list_files(root, TABLE):
        table = Table.read(paths[0], "\t")
    elif paths := [
        path for directory in ("", "*/", "*/*/") for path in list_files(root, f"{directory}*_phenotypic.csv")
    ]:
        table = Table.stack([Table.read(path, ",") for path in paths])
    else:
        raise InputError(f"No ADHD-200 table in {root}. Download {TABLE} from {NITRC} and put it there.")
    sexes = {"0": 0, "1": 1}
    diagnoses = {"0": 0, "1": 1, "2": 1, "3": 1}
    return Participants(
        table,
        ids=table.parse_ids("ScanDir ID"),
        targets={Task("adhd", "binary", "DX"): table.decode_column("DX", diagnoses)},
        metadata={
            "site": table.parse_labels("Site", SITES),
            "age": table.parse_numbers("Age"),
            "sex": table.decode_column("Gender", sexes),
        },
        columns={"site": "Site", "age": "Age", "sex": "Gender"},
    )


def _read_matrix_atlas(matrices: list[Path]) -> tuple[Regions, Path]:
    """Return the regions that the files beside ``matrices`` describe, and the file that gives the region count."""
    centres_file = _find_region_file(matrices, CENTRES_SUFFIX)
    names_file = _find_region_file(matrices, NAMES_SUFFIX)
    centres = parse_numbers(centres_file, read_text(centres_file), column_count=3) if centres_file else None
    names = [line.strip() for line in read_text(names_file).strip().splitlines()] if names_file else None
    count = len(centres) if centres is not None else TextMatrix().read(FileSource(matrices[0])).region_count
    origin = centres_file or matrices[0]
    if names is not None and len(names) != count:
        raise InputError(f"{names_file} names {len(names)} regions, but {origin} has {count}. Download both again.")
    # The matrices carry no labels; their rows follow the atlas's labels in rising order.
    labels = LABELS if count == len(LABELS) else create_numeric_labels(count)
    return Regions.from_labels(ATLAS, labels, names, centres), origin


def _find_region_file(matrices: list[Path], suffix: str) -> Path | None:
    """Return a file beside ``matrices`` that ends in ``suffix``, or None. Raise InputError if such files differ."""
    directories = dict.fromkeys(path.parent for path in matrices)
    paths = [path for directory in directories for path in list_files(directory, f"*{suffix}")]
    versions = {read_text(path): path for path in paths}
    first, *others = {tuple(text.split()): path for text, path in versions.items()}.values() or [None]
    if others:
        raise InputError(f"{first} and {others[0]} describe different regions. Download both again.")
    return first
