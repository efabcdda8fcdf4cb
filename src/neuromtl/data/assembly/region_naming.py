"""The regions' names and networks: the keys ``labels``, ``networks`` and ``network_labels``."""

import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from pydantic import BeforeValidator, model_validator

from neuromtl.components import Settings
from neuromtl.data.cohort import Cohort
from neuromtl.data.readers.blocks import create_numeric_labels, number_repeats
from neuromtl.data.readers.cifti import is_image
from neuromtl.data.regions.atlas import UNASSIGNED, Regions
from neuromtl.data.regions.atlas_files import read_image
from neuromtl.data.regions.parcellation import OUTSIDE
from neuromtl.data.regions.reference_atlases import DOSENBACH, SEITZMAN
from neuromtl.data.regions.region_tables import RegionTable
from neuromtl.errors import InputError

#: In millimetres. The centre of a curved region can lie in white matter, just outside its network.
MAX_NETWORK_DISTANCE = 5.0
#: XCP-D drops the prefix ``7Networks_`` of Schaefer's names, so Yeo's abbreviations are matched too.
SCHAEFER_NAME = re.compile(
    r"(?:1?7[Nn]etworks_[LR]H_([A-Za-z]+)"
    r"|[LR]H_(Vis(?:Cent|Peri)?|TempPar|(?:SomMot|DorsAttn|SalVentAttn|Limbic|Cont|Default)[ABC]?))(?:_\w+)?_\d+"
)

File = Annotated[str | None, BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)]


class RegionKeys(Settings):
    """Display names and networks of the regions. Neither affects how a model identifies the atlas.

    Attributes:
        labels: a table of the names, and optionally the networks, of the first input's regions.
        networks: a NIfTI image with a number for each network, in the atlas's space.
        network_labels: a table of the names of that image's numbers.
    """

    labels: File = None
    networks: File = None
    network_labels: File = None

    @model_validator(mode="after")
    def _validate_network_labels(self) -> Self:
        if self.network_labels and not self.networks:
            raise ValueError("data.network_labels needs data.networks, the image whose numbers it names.")
        return self

    def apply_region_names(self, cohort: Cohort) -> Cohort:
        """Return ``cohort`` with region names and networks from these keys, or networks from Schaefer's names."""
        if cohort.regions is None and (self.labels or self.networks):
            raise InputError(
                "data.labels and data.networks need connectomes, and these are tabular features. Unset both."
            )
        inputs = dict(cohort.inputs)
        notes: list[str] = []
        for input_name, scans in cohort.inputs.items():
            if scans.regions is None:
                continue
            regions = scans.regions
            is_primary = scans is cohort.primary_input
            source = ""
            if self.labels and is_primary:
                path = Path(self.labels).expanduser()
                regions = _apply_label_table(regions, path)
                source = f"from {path.name}" if regions.networks != scans.regions.networks else ""
            if self.networks and (is_primary or regions.centres is not None):
                regions, source = self._assign_networks(regions, Path(self.networks).expanduser())
            elif not regions.networks and (networks := _parse_schaefer_networks(regions.titles or regions.names)):
                regions = replace(regions, networks=networks)
                source = "from the regions' names"
            notes += [note for note in regions.notes if note not in notes]
            if source:
                sizes = _format_network_sizes(regions.networks or ())
                suffix = f" of {input_name}" if len(inputs) > 1 else ""
                notes.append(f"Networks{suffix}, {source}, with their numbers of regions: {sizes}.")
            inputs[input_name] = replace(scans, regions=replace(regions, notes=()))
        return replace(cohort, inputs=inputs).add_notes(*notes)

    def _assign_networks(self, regions: Regions, path: Path) -> tuple[Regions, str]:
        """Return ``regions`` with networks from the image at ``path``, and a description of the method."""
        if not is_image(path):
            raise InputError(f"data.networks={path} is not a NIfTI image. If it is a table, set it as data.labels.")
        if regions.centres is None:
            raise InputError(
                f"data.networks needs region coordinates, which {regions.title} lacks. Give "
                "the atlas's image or centres, or a column network in data.labels."
            )
        image = read_image(path)
        if not len(image):
            raise InputError(f"{path} has no voxel with a label. Give an image with a number for each network.")
        if regions.parcellation:
            overlaps = regions.parcellation.count_overlaps(image)
            network_indices = np.where(overlaps.any(1), overlaps.argmax(1), OUTSIDE)
        else:
            network_indices = image.find_nearest_regions(regions.centres, MAX_NETWORK_DISTANCE)
        if len(set(network_indices) - {OUTSIDE}) < 2:
            raise InputError(
                f"The atlas's regions lie in fewer than two networks of data.networks={path}, which has {len(image)}. "
                "Give an image in the atlas's coordinate space, with an integer for each network."
            )
        numbers = [str(label) for label in image.labels]
        names = [f"network {number}" for number in numbers]
        if self.network_labels:
            file = _read_label_table(Path(self.network_labels).expanduser(), "data.network_labels")
            file, join_column = _select_rows(file, numbers, by_label=True)
            column = file.network_column or file.name_column
            titles = file.get_networks("") or file.get_names()
            names = [title or default for title, default in zip(titles, names, strict=True)]
            notes = file.create_notes("data.network_labels", (join_column, column), f"by {join_column or 'row order'}")
            regions = replace(regions, notes=(*regions.notes, *notes))
        networks = tuple(UNASSIGNED if index == OUTSIDE else names[index] for index in network_indices)
        method = "voxel overlap with" if regions.parcellation else "their centres in"
        return replace(regions, networks=networks), f"by {method} {path.name}"


def describe_inferred_anatomy(cohort: Cohort) -> list[str]:
    """Return a note on each input's region names and networks that are inferred from positions."""
    notes = []
    for input_name, scans in cohort.inputs.items():
        suffix = f" of {input_name}" if len(cohort.inputs) > 1 else ""
        if scans.regions and scans.regions.inferred_names:
            notes.append(
                f"Region names{suffix} are approximate: they are inferred from positions, taken as MNI, with the "
                f"atlases of {DOSENBACH} and {SEITZMAN}. data.labels replaces them."
            )
        if scans.regions and (networks := scans.regions.inferred_networks):
            notes.append(
                f"Networks{suffix} are approximate: they are inferred from positions, taken as MNI, with the atlas of "
                f"{SEITZMAN}. data.networks replaces them. Numbers of regions: {_format_network_sizes(networks)}."
            )
    return notes


def _format_network_sizes(networks: tuple[str, ...]) -> str:
    return ", ".join(f"{name} {count}" for name, count in sorted(Counter(networks).items()))


def _apply_label_table(regions: Regions, path: Path) -> Regions:
    file = _read_label_table(path, "data.labels")
    keys = list(regions.keys)
    if regions.parcellation:
        keys = [str(label) for label in regions.parcellation.labels]
    elif regions.is_anonymous and regions.keys == create_numeric_labels(len(regions)) and file.label_column:
        # The scans have no labels, so their regions follow the atlas's labels in ascending order.
        keys = sorted(set(file.get_labels()) - {"0"}, key=int)
        if len(keys) != len(regions):
            raise InputError(
                f"{path} lists {len(keys)} labels other than 0, and the scans have {len(regions)} regions without "
                "labels. List exactly those, or set data.atlas to the atlas's image."
            )
    by_label = bool(regions.parcellation or regions.labels)
    file, join_column = _select_rows(file, keys, by_label)
    used = (join_column, file.name_column, file.network_column)
    notes = file.create_notes("data.labels", used, f"by {join_column or 'row order'}")
    networks = file.get_networks(UNASSIGNED) or regions.networks
    regions = replace(regions, networks=networks, notes=(*regions.notes, *notes))
    if file.name_column is None:
        return regions
    names = file.get_names() if by_label else keys
    if len(set(names)) < len(names) or not all(names):
        names = [f"{name or 'region'} {key}" for name, key in zip(names, keys, strict=True)]
    return replace(regions, titles=tuple(names))


def _read_label_table(path: Path, key: str) -> RegionTable:
    file = RegionTable.read(path)
    if not (file.name_column or file.network_column):
        raise file.create_column_error(key, "name or network")
    if file.label_column:
        # Rejects a repeated label.
        file.table.parse_ids(file.label_column)
    return file


def _select_rows(file: RegionTable, keys: list[str], by_label: bool) -> tuple[RegionTable, str | None]:
    """Return ``file`` with one row per region in ``keys``, and the column that matched (None for row numbers)."""
    column = file.label_column if by_label else file.name_column
    if column:
        cells = file.get_labels() if by_label else number_repeats(file.table.get_cells(column))
    else:
        file = file.drop_background()
        cells = list(create_numeric_labels(len(file)))
        if set(cells) != set(keys):
            raise InputError(
                f"{file.table.title} has {len(file)} rows and no column {'index' if by_label else 'name'} with the "
                f"atlas's {len(keys)} labels ({', '.join(keys[:3])} ...). Add that column, with one row for each label."
            )
    rows = {cell: row for row, cell in enumerate(cells)}
    for key in keys:
        # A name that only the table repeats could mean either row.
        is_ambiguous = f"{key} (2)" in rows and f"{key} (2)" not in keys
        if key not in rows or is_ambiguous:
            raise InputError(
                f"{file.table.title} has {'several' if is_ambiguous else 'no'} rows for label {key}. Give the "
                "table that belongs with this atlas, with one row for each label."
            )
    return file.take([rows[key] for key in keys]), column


def _parse_schaefer_networks(names: tuple[str, ...]) -> tuple[str, ...] | None:
    matches = [SCHAEFER_NAME.fullmatch(name) for name in names]
    if 2 * matches.count(None) >= len(names):
        return None
    return tuple(match[1] or match[2] if match else UNASSIGNED for match in matches)
