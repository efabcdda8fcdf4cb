"""Reader of parcellated CIFTI-2 time series and matrices, whose headers name the axes and the parcels."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from neuromtl.data.readers import limits
from neuromtl.data.readers.blocks import Block
from neuromtl.data.readers.registry import SCAN_READERS
from neuromtl.data.readers.text import translate_read_errors
from neuromtl.errors import InputError

NIFTI_SUFFIXES = (".nii", ".nii.gz")
CIFTI_SUFFIX = re.compile(r"\.[dp]+(tseries|conn|connseries|connscalar|scalar|label)\.nii(\.gz)?$", re.IGNORECASE)
PARCELS, SERIES, DENSE = (f"CIFTI_INDEX_TYPE_{axis_type}" for axis_type in ("PARCELS", "SERIES", "BRAIN_MODELS"))


def is_image(path: Path) -> bool:
    return path.name.casefold().endswith(NIFTI_SUFFIXES)


def is_cifti(path: Path) -> bool:
    from nibabel import Cifti2Image

    return bool(CIFTI_SUFFIX.search(path.name)) or Cifti2Image.path_maybe_image(path)[0]


@SCAN_READERS.register(*NIFTI_SUFFIXES)
def read_cifti(path: Path, variable: str | None = None) -> Block:
    import nibabel

    with translate_read_errors(
        path, "CIFTI-2", "Convert CIFTI-1 with `wb_command -file-convert -cifti-version-convert IN 2 OUT`."
    ):
        path.stat()
        image = nibabel.load(path, mmap=False)
        if not isinstance(image, nibabel.Cifti2Image):
            raise InputError(
                f"{path} is a NIfTI image; expected a parcellated CIFTI file. Extract its regional time series, or "
                "read it with data=table and data.atlas, separately from any CIFTI files."
            )
        return _convert_image(path, image)


def _convert_image(path: Path, image: Any) -> Block:
    axes = [image.header.matrix.get_index_map(axis) for axis in range(image.ndim)]
    axis_types = [axis.indices_map_to_data_type for axis in axes]
    if DENSE in axis_types:
        raise InputError(
            f"{path} is a dense CIFTI file, with values for each vertex. Use parcellated files (.ptseries.nii or "
            ".pconn.nii), created by `wb_command -cifti-parcellate IN.dtseries.nii ATLAS.dlabel.nii COLUMN "
            "OUT.ptseries.nii`."
        )
    if sorted(axis_types) not in ([PARCELS, PARCELS], [PARCELS, SERIES]):
        description = " by ".join(axis_type.rpartition("TYPE_")[2].lower() for axis_type in axis_types)
        raise InputError(
            f"{path} holds {description} (its CIFTI axes); expected a time series or a matrix. Restrict data.files to "
            ".ptseries.nii or .pconn.nii."
        )
    limits.check_bytes(path, 8 * math.prod(image.shape), limits.MAX_ARRAY_BYTES, "Use a coarser atlas.")
    values = np.asarray(image.dataobj, float)
    parcel_names = [tuple(parcel.name for parcel in axis.parcels) for axis in axes]
    if any(labels and len(labels) != length for labels, length in zip(parcel_names, values.shape, strict=True)):
        raise ValueError(f"the parcel counts in its header do not match its shape {values.shape}")
    if SERIES not in axis_types:
        if parcel_names[0] != parcel_names[1]:
            raise InputError(f"{path} has different parcels on its rows and columns. Use one atlas for both axes.")
        return Block(values, parcel_names[0], layout="matrices")
    time_axis = axis_types.index(SERIES)
    step = axes[time_axis].series_step * 10.0 ** axes[time_axis].series_exponent
    # Workbench writes a step of 1 by default, so that value means unknown.
    is_step_valid = axes[time_axis].series_unit == "SECOND" and step > 0 and step != 1
    series = np.ascontiguousarray(np.moveaxis(values, time_axis, 0))
    return Block(
        series, parcel_names[1 - time_axis], layout="series", repetition_time=step if is_step_valid else math.nan
    )
