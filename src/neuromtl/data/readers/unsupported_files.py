"""Error messages for files that are not supported as scans."""

from pathlib import Path

import numpy as np

from neuromtl.errors import InputError

EXPORT_REMEDY = "Save each scan's series or matrix as text, .npy or .mat."
EXCLUDE_REMEDY = "Exclude it from data.files."
# Each file type's description, extensions and remedy.
FILE_TYPES = (
    ("a pickle, which is never loaded since it can run code", ".pkl .pickle .pt .pth .joblib", "Save it as .npy."),
    ("compressed", ".gz .bz2 .xz .zst .zip .tar .tgz .7z", "Extract it, and set data.files to the contents."),
    ("an HDF5 file", ".h5 .hdf5 .hdf", EXPORT_REMEDY),
    ("an R data file", ".rds .rdata .rda", "Save each scan with write.csv."),
    (
        "a spreadsheet or a statistics package's table",
        ".xlsx .xlsm .xls .ods .sav .dta .parquet .feather",
        "If it lists the participants, set data.table to it. If it holds scans or edges, save it as CSV.",
    ),
    (
        "an image of voxels",
        ".head .brik .brik.gz .mgz .mgh .img .hdr .mif .dcm",
        "Pass NIfTI images to train.py or evaluate.py, and set data.atlas to a parcellation.",
    ),
    ("a surface file", ".gii .annot", f"Average its vertices over regions first. {EXPORT_REMEDY}"),
    ("a file of streamlines", ".tck .trk .trx", "Convert it to a matrix first, as tck2connectome does."),
    ("a graph", ".graphml .gml .gexf", "Save its adjacency matrix as text or .npy."),
    ("an AFNI dataset for SUMA", ".niml.dset", "Restrict data.files to the .netcc or .netts files."),
    ("a metadata file, report or figure", ".json .html .pdf .png .jpg .svg .log .md .roidat", EXCLUDE_REMEDY),
)


def reject_unsupported_file(path: Path) -> None:
    for suffix in ("".join(path.suffixes[-2:]), path.suffix):
        for description, suffixes, remedy in FILE_TYPES:
            if suffix.casefold() in suffixes.split():
                raise InputError(f"{path} is {description}, so it cannot be read as a scan. {remedy}")


def reject_edge_list(path: Path, values: np.ndarray) -> None:
    """Raise InputError if ``values`` are (region, region, value) rows, which would pass as a 3-region time series."""
    indices = values[:, :2]
    if values.shape[1] == 3 < len(values) and (indices >= 0).all() and (indices == np.rint(indices)).all():
        raise InputError(f"{path} looks like a list of edges (region, region, value per line). Save it as a matrix.")
