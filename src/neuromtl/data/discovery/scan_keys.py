"""Discovery of a user's scans and their format: per-subject files, one multi-scan array, images or pipeline outputs."""

import glob
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Literal

from pydantic import PrivateAttr

from neuromtl.configs import read_default
from neuromtl.data.discovery import edge_tables, sidecars
from neuromtl.data.discovery.derivatives import DerivativeKeys, ScanSelection, is_output, walk_files
from neuromtl.data.discovery.edge_tables import label_parts
from neuromtl.data.discovery.filenames import parse_atlas_label
from neuromtl.data.discovery.images import Confounds, ImageSeries, find_confounds_file, find_motion_table
from neuromtl.data.discovery.sidecar_format import SidecarFormat
from neuromtl.data.inference.block_format import BlockFormat
from neuromtl.data.inference.edge_order import is_flattened_matrix
from neuromtl.data.inference.format_inference import DEFAULT_FORMAT_SETTINGS, FormatSettings, infer_scan_format
from neuromtl.data.inference.orientation import Orientation
from neuromtl.data.inference.triangle import Triangle
from neuromtl.data.participants.tables import normalise_id
from neuromtl.data.participants.task_keys import Cells
from neuromtl.data.readers import arrays, cifti
from neuromtl.data.readers.cifti import is_image
from neuromtl.data.readers.scan_sources import FileSource, ScanFile, ScanSource
from neuromtl.data.regions.atlas_files import count_regions
from neuromtl.errors import InputError


class ScanKeys(DerivativeKeys):
    """The config keys that locate the scans and describe their format.

    ``files`` is a glob pattern or a directory, or one of either per table. ``atlas`` is a region file, or the atlas
    label in the file names. ``variable`` selects an array in a file. ``stack_ids`` gives a multi-scan file's IDs.
    """

    files: str | tuple[str, ...]
    task: str | None = None
    orientation: Orientation = read_default("data/table", "orientation")
    fisher_z: bool | None = None
    weights: bool | None = None
    triangle: Triangle | None = None
    region_columns: str | None = None
    keep_columns: Cells = None
    symmetrize: bool = read_default("data/table", "symmetrize")
    variable: str | None = None
    stack_ids: str | None = None
    stack_axis: Literal[0, 2] | None = None
    confounds: Confounds = read_default("data/table", "confounds")

    #: The format settings and the region count of a model's training files.
    _training_settings: FormatSettings = PrivateAttr(DEFAULT_FORMAT_SETTINGS)
    _region_count: int | None = PrivateAttr(None)

    def get_format_settings(self) -> FormatSettings:
        values = {field.name: getattr(self, field.name) for field in fields(FormatSettings)}
        return replace(FormatSettings(**values), keep_columns=self.keep_columns or ())

    def get_region_file(self) -> Path | None:
        """Return ``atlas`` as the path of a region table or image; None if it is unset or has no file extension."""
        path = Path(self.atlas or "").expanduser()
        return path if path.suffix else None

    def select_scans(self, subject_by_path: Mapping[Path, str], subjects: Collection[str]) -> ScanSelection:
        """Return the files that match the configured BIDS entities, and their reader. Only ``subjects``' are opened."""
        root = ", ".join(ensure_tuple(self.files))
        selector = self.model_copy(update={"atlas": None}) if self.get_region_file() else self
        if self.region_columns and any(is_output(path) or is_image(path) for path in subject_by_path):
            raise InputError("data.region_columns does not apply to images or XCP-D and C-PAC outputs. Remove it.")
        if any(map(is_output, subject_by_path)):
            return selector.select_outputs(root, subject_by_path, self.keep_columns or ())
        if selector.atlas and not any(parse_atlas_label(path) for path in subject_by_path):
            raise InputError(f"data.atlas={self.atlas} is not a file. Set it to a region table or a NIfTI image.")
        runs = selector.select_runs(root, subject_by_path)
        files = runs.files
        images = [file.path for file in files if is_image(file.path)]
        if not images:
            selection = self._attach_sidecars(self.infer_format(files, subjects, self.variable))
        elif cifti.is_cifti(images[0]):
            selection = self._select_cifti_format(files, subjects)
        else:
            selection = self._select_image_format(files)
        notes = (*runs.notes, *selection.notes, *self.describe_censoring())
        return replace(selection, notes=notes, exclusion_reasons=runs.exclusion_reasons)

    def _attach_sidecars(self, selection: ScanSelection, is_pipeline_output: bool = False) -> ScanSelection:
        file_format = SidecarFormat(selection.file_format, is_pipeline_output, self.get_motion_threshold())
        files = [replace(file, sidecars=file_format.find_sidecars(file.path)) for file in selection.files]
        if not (file_format.censor_motion or any(file.sidecars for file in files)):
            return selection
        notes = selection.notes
        json_count = sum(any(path.suffix == ".json" for path in file.sidecars) for file in files)
        if json_count and not is_pipeline_output:
            notes += (
                f"{json_count:,} files have a JSON sidecar. Its mean framewise displacement and repetition time, "
                "where present, give the scan's motion and minutes.",
            )
        return replace(selection, files=files, file_format=file_format, notes=notes)

    def infer_format(
        self, files: list[ScanFile], subjects: Collection[str], variable: str | None = None
    ) -> ScanSelection:
        """Return ``files`` with a reader whose settings, such as orientation, are inferred from ``subjects``' scans."""
        if self.get_motion_threshold() and not all(isinstance(file.source, FileSource) for file in files):
            raise InputError(
                f"data.censor_motion={self.censor_motion:g} needs a time series file and a motion table for each "
                f"run, which stacked arrays, edge tables and arrays in memory lack. Censor the volumes beforehand, "
                f"and {sidecars.DISABLE_CENSORING}."
            )
        sources = [file.source for file in files if file.subject in subjects and not file.exclusion_reason]
        if not sources:
            return ScanSelection(files, BlockFormat(variable=variable))
        region_path = self.get_region_file()
        region_count = count_regions(region_path) if region_path else self._region_count
        file_format, notes = infer_scan_format(
            sources, variable, self.get_format_settings(), self._training_settings, region_count
        )
        return ScanSelection(files, file_format, notes=notes)

    def reject_stack(self, path: Path) -> None:
        if not arrays.is_array_file(path):
            return
        array, _ = arrays.read_content(path, self.variable)
        has_flat_matrices = (
            array.ndim == 2 and len(array) > 1 and array.dtype.kind == "f" and is_flattened_matrix(array[0])
        )
        if has_flat_matrices or array.squeeze().ndim > 2 or (array.dtype == object and array.size > 1):
            raise InputError(
                f"{path} holds several scans and no subject IDs. Set data.stack_ids to a text file or a variable with "
                "the IDs in order, or set data.stack_ids=table if the scans are in the order of the table's rows."
            )

    def select_stack(
        self, paths: Sequence[Path], subject_by_id: Mapping[str, str], subjects: Collection[str]
    ) -> ScanSelection:
        if len(paths) > 1 or not arrays.is_array_file(paths[0]):
            raise InputError(f"With data.stack_ids, data.files must be one .npy, .npz or .mat file; got {self.files}.")
        scans = arrays.read_stack(paths[0], self.variable, self.stack_ids or "", self.stack_axis, list(subject_by_id))
        files = _assign_subjects(scans, subject_by_id)
        # The parts are already selected; ``variable`` puts the selection in the cache key.
        return self.infer_format(files, subjects, variable=f"{self.variable}, along {self.stack_axis}")

    def _select_cifti_format(self, files: list[ScanFile], subjects: Collection[str]) -> ScanSelection:
        """Return the CIFTI ``files`` with their reader, which also applies any XCP-D motion and censoring tables."""
        # Read one file before the atlas is opened, so that a dense file gets its specific error.
        for file in [file for file in files if file.subject in subjects][:1]:
            file.source.read_block()
        if any(sidecars.find_sidecar(file.path, sidecars.OUTLIERS, *sidecars.MOTION) for file in files):
            note = "Reading the CIFTI files as XCP-D's, with the motion and censoring in their sidecar tables."
            selection = ScanSelection(files, BlockFormat(keep_columns=self.keep_columns or ()), notes=(note,))
            return self._attach_sidecars(selection, is_pipeline_output=True)
        return self._attach_sidecars(self.infer_format(files, subjects))

    def select_edge_table(
        self, paths: Sequence[Path], subject_by_id: Mapping[str, str], subjects: Collection[str]
    ) -> ScanSelection | None:
        """Return the scans in ``paths`` if it is one text file with a row of edges per subject; otherwise None."""
        rows = edge_tables.read_cohort_rows(paths[0], subject_by_id, self.stack_ids) if len(paths) == 1 else None
        if not rows:
            return None
        files = _assign_subjects(label_parts(paths[0], rows), subject_by_id)
        return self.infer_format(files, subjects, variable=self.stack_ids and "rows")

    def _select_image_format(self, files: list[ScanFile]) -> ScanSelection:
        atlas = self.get_region_file()
        if atlas is None or not is_image(atlas):
            raise InputError(f"NIfTI scans need data.atlas, a NIfTI parcellation in the same space; got {self.atlas}.")
        threshold = self.get_motion_threshold()
        tables = [find_motion_table(file.path, threshold) for file in files]
        confounds = self.confounds
        if confounds == "auto":
            confounds = "simple" if any(find_confounds_file(file.path) for file in files) else "none"
        files = [
            replace(file, sidecars=(atlas, *filter(None, [table]), *sidecars.find_json_sidecars(file.path)))
            for file, table in zip(files, tables, strict=True)
        ]
        removed = "no confounds" if confounds == "none" else f"fMRIPrep's confounds (nilearn's {confounds} strategy)"
        note = f"Averaging the images over the regions of {atlas.name}, and removing {removed}."
        return ScanSelection(files, ImageSeries(atlas, confounds, threshold), notes=(note,))


def _assign_subjects(scans: Sequence[tuple[str, ScanSource]], subject_by_id: Mapping[str, str]) -> list[ScanFile]:
    return [ScanFile(source, subject_by_id.get(normalise_id(name), name)) for name, source in scans]


def ensure_tuple(value: str | tuple[str, ...]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value


def find_matching_files(pattern: str, ignored_paths: Collection[Path]) -> list[Path]:
    expanded_path = Path(pattern).expanduser()
    if expanded_path.is_dir():
        paths = [path for path in walk_files(expanded_path) if is_output(path)]
        if not paths:
            raise InputError(
                f"data.files={pattern} is a directory without XCP-D or C-PAC outputs. For other files, use a quoted "
                f"pattern, such as 'data.files={expanded_path / '*.tsv'}'."
            )
        return paths
    # Path.glob takes no absolute pattern.
    matches = glob.glob(str(expanded_path), recursive=True)  # noqa: PTH207
    paths = [path for path in map(Path, sorted(matches)) if not path.is_dir() and path.absolute() not in ignored_paths]
    if not paths:
        raise InputError(
            f"data.files={pattern} matches no file, starting from {Path.cwd()}. Use a quoted pattern, such as "
            "'data.files=series/*.tsv'."
        )
    # JSON files that a pattern matches along with scans are their sidecars.
    return [path for path in paths if path.suffix != ".json"] or paths
