"""Regions' names, centres and voxels, from a parcellation image or a table."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from neuromtl.data.inference.non_regions import is_non_region_name
from neuromtl.data.participants.table_keys import find_columns
from neuromtl.data.readers.blocks import create_numeric_labels, number_repeats
from neuromtl.data.readers.cifti import is_image
from neuromtl.data.regions.atlas import NUMBERED, UNASSIGNED, Regions
from neuromtl.data.regions.parcellation import Parcellation
from neuromtl.data.regions.region_tables import RegionTable
from neuromtl.errors import InputError

#: The first of these columns identifies the regions in a saved model, even if it holds numbers.
IDENTIFYING_COLUMNS = ("name", "region", "label")


def create_regions(labels: Sequence[str], path: Path | None = None, atlas: str = "") -> Regions:
    """Return the regions with the scans' ``labels``, and the names, centres or voxels in the file at ``path``."""
    if path is not None and not is_image(path):
        return _create_regions_from_table(RegionTable.read(path), labels)
    regions = Regions(tuple(labels), atlas=atlas)
    if all(label.isdecimal() for label in labels):
        # Numbers are specific to an atlas, so its name includes the size, and a model rejects another size.
        regions = Regions.from_labels(atlas or f"{NUMBERED}{len(labels)}", labels, ["region"] * len(labels))
    return attach_image(regions, path)


def count_regions(path: Path) -> int:
    return len(read_image(path)) if is_image(path) else len(RegionTable.read(path).drop_background())


def _create_regions_from_table(file: RegionTable, labels: Sequence[str]) -> Regions:
    """Return the regions of ``file``, matched to the scans' region ``labels``, or by row order if they are 1 to n."""
    identifying_column = next(iter(find_columns(file.table, IDENTIFYING_COLUMNS)), None)
    if not (identifying_column or file.name_column or file.centre_columns or file.network_column):
        raise file.create_column_error("data.atlas", "name, network, or x, y and z")
    foreground = file.drop_background(len(labels))
    has_background = len(foreground) < len(file)
    file, join_column, join = _join_rows(_drop_non_regions(foreground, labels), labels)
    if has_background:
        join += ", without its background row"
    if len(file) < len(foreground):
        join += ", without the non-regions that are excluded from the scans"
    is_unlabelled = tuple(labels) == create_numeric_labels(len(labels))
    if identifying_column is None and is_unlabelled:
        identifying_column = file.name_column

    def get_unique_names(column: str | None) -> tuple[str, ...]:
        names = file.table.get_cells(column) if column else labels
        if len(set(names)) == len(names):
            return tuple(names)
        if column == join_column:
            return tuple(labels)
        return tuple(f"{name} {label}" for name, label in zip(names, labels, strict=True))

    has_titles = file.name_column not in (None, identifying_column)
    used = (join_column, identifying_column, file.name_column, *file.centre_columns, file.network_column)
    return replace(
        create_regions(get_unique_names(identifying_column)),
        titles=get_unique_names(file.name_column) if has_titles else None,
        centres=_read_centres(file),
        networks=file.get_networks(UNASSIGNED),
        notes=file.create_notes("data.atlas", used, join),
    )


def _drop_non_regions(file: RegionTable, labels: Sequence[str]) -> RegionTable:
    """Return ``file`` without rows such as ``CSF``, if the remaining rows have the names in ``labels``."""
    names = number_repeats(file.get_names())
    rows = [row for row, name in enumerate(names) if name in labels or not is_non_region_name(name)]
    return file.take(rows) if {names[row] for row in rows} == set(labels) else file


def _join_rows(file: RegionTable, labels: Sequence[str]) -> tuple[RegionTable, str | None, str]:
    """Return ``file`` sorted as ``labels``, the column that holds them (None if by row order), and text for a note."""
    table = file.table
    if len(file) != len(labels):
        raise InputError(
            f"{table.title} lists {len(file)} regions{'' if file.has_header else ' and no recognised header'}, but "
            f"the scans have {len(labels)}. Set data.atlas to the atlas that the scans were made with."
        )
    orders = {}
    for column in table.frame.columns.drop(list(file.centre_columns)):
        cells = list(number_repeats(table.get_cells(column)))
        if column == file.label_column and set(cells) != set(labels):
            cells = file.get_labels()
        if set(cells) == set(labels):
            orders[column] = list(map(cells.index, labels))
    if orders:
        column, order = next(iter(orders.items()))
        conflicts = [name for name in orders if orders[name] != order]
        if conflicts and column not in (file.label_column, file.name_column):
            raise InputError(
                f"{table.title}: the columns {column} and {conflicts[0]} both hold the scans' region labels, in "
                "different orders. Remove the one that does not label the scans' regions."
            )
        return file.take(order), column, f"by {column}"
    if tuple(labels) != create_numeric_labels(len(labels)):
        raise InputError(
            f"No column of {table.title} holds the scans' region labels ({', '.join(labels[:3])} ...). Add one; its "
            f"columns are: {', '.join(table.frame.columns)}."
        )
    numbers = list(map(int, file.get_labels()))
    warning = f" (not by {file.label_column}, which is unsorted)" if numbers != sorted(numbers) else ""
    return file, None, f"by row order{warning}"


def _read_centres(file: RegionTable) -> np.ndarray | None:
    # With only some of x, y and z, ``parse_numbers`` reports the missing column.
    columns = file.centre_columns or ("xyz" if find_columns(file.table, "xyz") else ())
    if not columns:
        return None
    centres = np.stack([file.table.parse_numbers(column) for column in columns], axis=1)
    blank_rows = np.flatnonzero(np.isnan(centres).any(axis=1))
    if len(blank_rows):
        raise InputError(
            f"{file.table.locations[blank_rows[0]]}: a coordinate is missing. Fill in {', '.join(columns)}."
        )
    return centres


def attach_image(regions: Regions, path: Path | None) -> Regions:
    """Return ``regions`` with the voxels of the image at ``path``, and their centres of mass if it has no centres.

    A ``path`` of None changes nothing. Raise InputError if the image's labels differ from the regions'.
    """
    if path is None:
        return regions
    image = read_image(path)
    indices = {str(label): index for index, label in enumerate(image.labels)}
    # Unlabelled scans follow the atlas's labels in ascending order, as nilearn's maskers write them.
    labels = tuple(indices) if regions.keys == create_numeric_labels(len(indices)) else regions.keys
    if unmatched := sorted(set(indices) ^ set(labels)):
        raise InputError(
            f"{path} has {len(indices)} regions and the scans have {len(labels)}, and label {unmatched[0]} is only in "
            f"the {'image' if unmatched[0] in indices else 'scans'}. Use the atlas that the scans were made with."
        )
    image = image.take(np.array([indices[label] for label in labels]))
    centres = image.compute_centres() if regions.centres is None else regions.centres
    return replace(regions, centres=centres, parcellation=image)


def read_image(path: Path) -> Parcellation:
    import nibabel
    from nibabel.filebasedimages import ImageFileError
    from nibabel.spatialimages import HeaderDataError
    from nibabel.wrapstruct import WrapStructError

    try:
        image = nibabel.Nifti1Image.from_filename(path)
        # AFNI writes volumes with trailing axes of length one.
        volume = np.rint(image.get_fdata()).astype(int).reshape(image.shape[:3])
    except (OSError, EOFError, ValueError, zlib.error, ImageFileError, HeaderDataError, WrapStructError) as error:
        raise InputError(
            f"Cannot read the atlas {path} ({error}). Expected an intact 3D NIfTI-1 image of integer region labels."
        ) from None
    return Parcellation.from_volume(volume, image.affine)
