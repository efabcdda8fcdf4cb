"""Reading other tools' formats, compared with a direct library call and correlation, in single-thread CPU seconds."""

import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.io import loadmat, savemat
from threadpoolctl import threadpool_limits

from benchmarks.measure import Row
from neuromtl.data.assembly.connectomes import read_connectomes
from neuromtl.data.cohort import Locations
from neuromtl.data.discovery.cohort_files import find_scans
from neuromtl.data.readers.scan_sources import PartSource
from neuromtl.data.simulated import Simulated
from neuromtl.data.sources.table import TableCohort

REGION_COUNT = 64
UPPER, LOWER = np.triu_indices(REGION_COUNT, 1), np.tril_indices(REGION_COUNT, -1)
NAMES = [f"{side}_{region}" for side in "LR" for region in range(REGION_COUNT // 2)]
LABELS = "\t".join(map(str, range(1, REGION_COUNT + 1)))
NETCC = "\n".join([f"# {REGION_COUNT}", "# 1", "# WITH_ROI_LABELS", "\t".join(NAMES), LABELS, "# CC"])


class FileFormat(NamedTuple):
    """``write`` saves a series to a path, and ``read`` loads that path with the library named by ``peer``."""

    suffix: str
    write: Callable[[Path, np.ndarray], object]
    peer: str
    read: Callable[[Path], object]
    keys: dict[str, Any]


def compute_correlation_matrix(series: np.ndarray) -> np.ndarray:
    return np.corrcoef(series.T)


def write_cifti(path: Path, series: np.ndarray) -> None:
    from nibabel import cifti2

    cortex = cifti2.BrainModelAxis.from_surface(np.arange(REGION_COUNT), REGION_COUNT, "CortexLeft")
    parcels = cifti2.ParcelsAxis.from_brain_models([(name, cortex[k : k + 1]) for k, name in enumerate(NAMES)])
    cifti2.Cifti2Image(series.astype("f4"), (cifti2.SeriesAxis(0, 2, len(series)), parcels)).to_filename(path)


def read_cifti(path: Path) -> np.ndarray:
    from nibabel import cifti2

    return compute_correlation_matrix(cifti2.Cifti2Image.from_filename(path).get_fdata())


FORMATS = {
    "lines of edges": FileFormat(
        ".txt",
        lambda path, x: np.savetxt(path, [compute_correlation_matrix(x)[LOWER]], "%.6f"),
        "numpy.loadtxt",
        np.loadtxt,
        {"triangle": "lower", "fisher_z": False},
    ),
    "triangles": FileFormat(
        ".csv",
        lambda path, x: np.savetxt(path, np.triu(compute_correlation_matrix(x)), "%.6f", ","),
        "numpy.loadtxt",
        lambda path: np.loadtxt(path, delimiter=",")[UPPER],
        {},
    ),
    ".netcc files": FileFormat(
        ".netcc",
        lambda path, x: np.savetxt(path, compute_correlation_matrix(x), "%12.4f", "\t", header=NETCC, comments=""),
        "numpy.loadtxt",
        lambda path: np.loadtxt(path, skiprows=6)[UPPER],
        {},
    ),
    "series with chosen columns": FileFormat(
        ".mat",
        lambda path, x: savemat(path, {"ROISignals": np.c_[x, x[::-1]]}),
        "scipy.io.loadmat",
        lambda path: compute_correlation_matrix(loadmat(path)["ROISignals"][:, :REGION_COUNT])[UPPER],
        {"region_columns": f"1-{REGION_COUNT}"},
    ),
    "structs": FileFormat(
        ".mat",
        lambda path, x: savemat(path, {"res": {"fc": compute_correlation_matrix(x)}}),
        "scipy.io.loadmat",
        lambda path: loadmat(path, simplify_cells=True)["res"]["fc"][UPPER],
        {"variable": "res.fc"},
    ),
    "CIFTI series": FileFormat(".ptseries.nii", write_cifti, "nibabel", read_cifti, {}),
}


def write_table(path: Path, ids: list[str], series: np.ndarray) -> None:
    header = [f"{first}_{second}" for first, second in zip(*UPPER, strict=True)]
    edges = pd.DataFrame([compute_correlation_matrix(scan)[UPPER] for scan in series], ids, header)
    edges.to_csv(path, index_label="subject", float_format="%.6f")


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def compare_with_peer(
    expected_edges: np.ndarray, title: str, source: TableCohort, peer: str, read: Callable[[], object]
) -> Row:
    """Time ``source`` against ``read``. ``expected_edges`` are the first subject's edges."""
    participants, id_lookup = source.load_participants([Path(str(source.table))])
    directory = Path(str(source.table)).parent
    find = partial(find_scans, {"": source}, dict.fromkeys(participants.ids, ""), id_lookup, [], participants)
    scan_files, discovery_seconds = find(), 0.0
    if isinstance(scan_files.files[0].source, PartSource):
        # A file that holds all subjects is parsed during discovery.
        discovery_seconds = measure_cpu_seconds(find)
    seconds = measure_cpu_seconds(
        lambda: read_connectomes([[file.source] for file in scan_files.files], scan_files.file_format)
    )
    load = partial(source.load, Locations(directory, directory / "cache"))
    notes = f"the whole cold load takes {measure_cpu_seconds(load):.3g} s"
    quality = f"edges differ by {np.abs(load().edges[0] - expected_edges).max():.0e}"
    return Row(title, peer, discovery_seconds + seconds, measure_cpu_seconds(read), quality, notes)


def formats(quick: bool) -> Iterator[Row]:
    simulated = Simulated(subjects=8 if quick else 1000, regions=REGION_COUNT, volumes=168, dead_fraction=0)
    table, series = simulated.table(), simulated.series().astype(float)
    ids, thread_count = table["subject"].tolist(), torch.get_num_threads()
    expected_edges = compute_correlation_matrix(series[0])[UPPER]
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name, threadpool_limits(1):
        directory = Path(name)
        table.to_csv(directory / "table.csv", index=False)
        keys = {"table": f"{directory}/table.csv", "id": "subject", "target": "age"}
        for index, (title, file_format) in enumerate(FORMATS.items()):
            (format_directory := directory / f"form{index}").mkdir()
            paths = [format_directory / f"{subject}{file_format.suffix}" for subject in ids]
            for path, scan in zip(paths, series, strict=True):
                file_format.write(path, scan)
            source = TableCohort.parse(keys | file_format.keys | {"files": f"{format_directory}/*"})
            yield compare_with_peer(
                expected_edges,
                f"Reading {len(ids):,} {title}",
                source,
                file_format.peer,
                partial(list, map(file_format.read, paths)),
            )
        write_table(edges := directory / "edges.csv", ids, series)
        source = TableCohort.parse(keys | {"files": str(edges), "fisher_z": False})
        yield compare_with_peer(
            expected_edges,
            f"Reading a table of {len(ids):,} rows of edges",
            source,
            "pandas.read_csv",
            partial(pd.read_csv, edges),
        )
    torch.set_num_threads(thread_count)
