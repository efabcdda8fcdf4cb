"""Small simulated cohorts, written to disk in their published layouts.

Each writer takes a ``data_root``, writes half of a ``Simulated`` source's subjects (one study), and returns
a ``Dataset``. Both atlases cover the same brain: ADHD-200's has fewer regions, permuted and translated by
a millimetre, so equal labels denote different locations, as in the published atlases.
"""

from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd

from neuromtl.data.simulated import Simulated

SMALL_SOURCE = Simulated(subjects=48, regions=16, volumes=60, dead_fraction=0.1)


@dataclass(frozen=True)
class Dataset:
    """``series`` is ``[subject, volume, region]``, and ``regions`` are indices into the simulator's atlas."""

    ids: list[str]
    cases: np.ndarray
    series: np.ndarray
    regions: np.ndarray
    table: Path
    files: list[Path]


def compute_edges(series: np.ndarray) -> np.ndarray:
    """Return the upper triangle of NumPy's correlation matrix for the ``[volume, region]`` array ``series``."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.corrcoef(series.T)[np.triu_indices(series.shape[1], 1)]


def write_abide(data_root: Path, source: Simulated = SMALL_SOURCE) -> Dataset:
    """Write the scans and a table whose extra last row has no scan."""
    rows, series = _select_study(source, "asd", np.arange(source.regions))
    root = data_root / "ABIDE_pcp"
    directory = root / "cpac" / "filt_noglobal"
    directory.mkdir(parents=True)
    ids = [str(50001 + row) for row in range(len(rows))]
    file_ids = [f"{site.title()}_1_{subject:0>7}" for site, subject in zip(rows["site"], ids, strict=True)]
    files = [directory / f"{file_id}_rois_cc200.1D" for file_id in file_ids]
    labels = np.arange(source.regions) + 1
    for path, scan in zip(files, series, strict=True):
        np.savetxt(path, scan, "%.6f", "\t", header="\t".join(f"#{n}" for n in labels), comments="")

    table = pd.DataFrame(
        {
            "SUB_ID": ids,
            "SITE_ID": rows["site"].str.upper(),
            "FILE_ID": file_ids,
            "DX_GROUP": 2 - rows["case"],
            "AGE_AT_SCAN": rows["age"],
            "SEX": 2 - rows["sex"].astype(int),
            "func_mean_fd": rows["motion"],
            "fold": rows["fold"],
        }
    )
    unscanned = table.iloc[:1].assign(SUB_ID="59999", FILE_ID="no_filename")
    path = root / "Phenotypic_V1_0b_preprocessed1.csv"
    pd.concat([table, unscanned], ignore_index=True).to_csv(path)

    atlas = source.atlas()
    pd.DataFrame(
        {
            "ROI number": labels,
            "center of mass": ["({};{};{})".format(*centre) for centre in atlas.centres],
            "AAL": '["None": 1.00]',
            "Harvard-Oxford": [f'["None": 0.55]["{network}": 0.45]' for network in atlas.networks],
        }
    ).to_csv(root / "CC200_ROI_labels.csv", index=False)
    return Dataset(ids, rows["case"].to_numpy(), series, labels - 1, path, files)


def write_adhd200_matrices(data_root: Path, source: Simulated = SMALL_SOURCE) -> Dataset:
    """Write the scans and a table whose extra last row has no scan."""
    rows, series, regions, ids, table = _write_adhd200_table(data_root, source)
    directory = data_root / "ADHD200" / "ADHD200_CC200"
    directory.mkdir()
    atlas = source.atlas().take(regions)
    files = []
    for subject, scan in zip(ids, series, strict=True):
        stem = f"Peking_1_{subject:0>7}"
        matrix = np.zeros((len(regions), len(regions)))
        matrix[np.triu_indices(len(regions), 1)] = np.nan_to_num(compute_edges(scan))
        files.append(directory / f"{stem}_connectivity_matrix_file.txt")
        np.savetxt(files[-1], matrix + matrix.T)
        np.savetxt(directory / f"{stem}_region_xyz_centers_file.txt", atlas.centres + 1, "%g", newline=" \n")
        (directory / f"{stem}_region_names_full_file.txt").write_text("\n".join(atlas.networks) + "\n")
    return Dataset(ids, rows["case"].to_numpy(), series, regions, table, files)


def write_athena(data_root: Path, source: Simulated = SMALL_SOURCE) -> Dataset:
    """Write a filtered run and an unfiltered run of noise per subject. Labels 2 and 5 are absent."""
    rows, series, regions, ids, table = _write_adhd200_table(data_root, source)
    labels = create_athena_labels(len(regions))
    noise = np.random.default_rng(0).standard_normal(series.shape)
    files = []
    for subject, scan, unfiltered in zip(ids, series, noise, strict=True):
        files.append(write_athena_run(data_root, subject, scan))
        write_athena_run(data_root, subject, unfiltered, prefix="snwmrda")

    affine = nibabel.affines.from_matvec(2 * np.eye(3), [-100, -100, -100])
    volume = np.zeros((100, 100, 100), np.int16)
    volume[tuple(np.rint((source.atlas().centres[regions] + 100) / 2).astype(int).T)] = labels
    templates = data_root / "ADHD200" / "ADHD200_CC200_TCs_filtfix" / "templates"
    templates.mkdir()
    nibabel.Nifti1Image(volume, affine).to_filename(templates / "ADHD200_parcellate_200.nii.gz")
    return Dataset(ids, rows["case"].to_numpy(), series, regions, table, files)


def write_athena_run(
    data_root: Path, subject: str, series: np.ndarray, session: int = 1, run: int = 1, prefix: str = "sfnwmrda"
) -> Path:
    directory = data_root / "ADHD200" / "ADHD200_CC200_TCs_filtfix" / "NYU" / f"{subject:0>7}"
    directory.mkdir(parents=True, exist_ok=True)
    stem = f"{prefix}{subject:0>7}_session_{session}_rest_{run}"
    lines = [["File", "Sub-brick", *(f"Mean_{label}  " for label in create_athena_labels(series.shape[1]))]]
    lines += [[f"{stem}.nii.gz", f"{n}[?]", *(f"{value:.6f}" for value in row)] for n, row in enumerate(series)]
    path = directory / f"{stem}_cc200_TCs.1D"
    path.write_text("".join("\t".join(line) + "\n" for line in lines))
    return path


def write_table_cohort(directory: Path, source: Simulated = SMALL_SOURCE) -> Dataset:
    """Write ``participants.tsv`` and a series without a header for each subject, in ``series/``."""
    rows, series = _select_study(source, "asd", np.arange(source.regions))
    ids = [f"sub-{row + 1:03d}" for row in range(len(rows))]
    (directory / "series").mkdir(parents=True)
    files = [directory / "series" / f"{subject}_cc20.tsv" for subject in ids]
    for path, scan in zip(files, series, strict=True):
        np.savetxt(path, scan, "%.6f", "\t")
    table = pd.DataFrame(
        {
            "participant_id": ids,
            "Age": rows["age"],
            "Gender": rows["sex"].map({0: "F", 1: "M"}),
            "Group": rows["case"].map({0: "control", 1: "patient"}),
            "case": rows["case"],
            "Scan site": rows["site"],
            "Mean FD": rows["motion"],
        }
    )
    table.to_csv(directory / "participants.tsv", sep="\t", index=False)
    return Dataset(
        ids, rows["case"].to_numpy(), series, np.arange(source.regions), directory / "participants.tsv", files
    )


def write_pnc(data_root: Path, pipeline: str, source: Simulated = SMALL_SOURCE, atlas_key: str = "seg") -> Dataset:
    """Write a resting run per subject, as a series (``files``) and a matrix, and a task run of noise."""
    rows, series = _select_study(source, "adhd", np.arange(source.regions))
    ids = [str(1000001 + row) for row in range(len(rows))]
    noise = np.random.default_rng(0).standard_normal(series.shape)
    files = []
    for subject, scan, task_scan in zip(ids, series, noise, strict=True):
        files.append(write_pnc_run(data_root, pipeline, subject, scan, atlas_key=atlas_key))
        write_pnc_run(data_root, pipeline, subject, task_scan, "task-frac2back", atlas_key=atlas_key)
    path = data_root / "PNC" / "study-PNC_desc-participants.tsv"
    sexes = rows["sex"].map({0: "Female", 1: "Male"})
    pd.DataFrame({"participant_id": ids, "sex": sexes, "age": rows["age"]}).to_csv(path, sep="\t", index=False)
    return Dataset(ids, rows["case"].to_numpy(), series, np.arange(source.regions), path, files)


def write_pnc_run(
    data_root: Path,
    pipeline: str,
    subject: str,
    series: np.ndarray,
    run: str = "task-rest_acq-singleband",
    atlas: str | None = None,
    atlas_key: str = "seg",
    outliers: np.ndarray | None = None,
) -> Path:
    """Return the series' path. The file retains the volumes that ``outliers`` marks, as in XCP-D's ``abcd`` mode."""
    directory = data_root / "PNC" / pipeline / f"sub-{subject}" / "ses-PNC1" / "func"
    directory.mkdir(parents=True, exist_ok=True)
    stem = f"sub-{subject}_ses-PNC1_{run}"
    outliers = np.zeros(len(series), bool) if outliers is None else outliers
    with np.errstate(invalid="ignore", divide="ignore"):
        matrix = np.corrcoef(series[~outliers].T)
    if pipeline == "cpac":
        stem += f"_atlas-{atlas or 'CC200'}_space-MNI152NLin6ASym_reg-36Parameter"
        path = directory / f"{stem}_desc-Mean_timeseries.1D"
        header = ",".join(f"Mean_{region + 1}" for region in range(series.shape[1]))
        np.savetxt(path, series, "%.6f", ",", header=header, comments="#")
        np.fill_diagonal(matrix, 0)
        np.savetxt(directory / f"{stem}_desc-PearsonNilearn_correlations.tsv", np.nan_to_num(matrix), delimiter="\t")
        return path

    pd.DataFrame({"framewise_displacement": outliers.astype(int)}).to_csv(
        directory / f"{stem}_outliers.tsv", index=False
    )
    stem += f"_space-fsLR_{atlas_key}-{atlas or '4S156Parcels'}"
    names = [f"LH_Vis_{region + 1}" for region in range(series.shape[1])]
    path = directory / f"{stem}_stat-mean_timeseries.tsv"
    covered = np.where(series.any(axis=0), series, np.nan)
    pd.DataFrame(covered, columns=names).to_csv(path, sep="\t", na_rep="n/a", index=False)
    pd.DataFrame(matrix, names, names).to_csv(
        directory / f"{stem}_stat-pearsoncorrelation_relmat.tsv", sep="\t", na_rep="n/a", index_label="Node"
    )
    return path


def write_rbc_pnc(
    data_root: Path, acq_counts: dict[str | None, int], region_count: int = 8, volume_count: int = 30
) -> tuple[pd.DataFrame, np.ndarray]:
    """Write PNC as RBC's XCP-D release in ``linc`` mode, with its participants table and functional QC table.

    Args:
        acq_counts: the number of subjects with each ``acq`` label of the resting scan; None for those without scans.

    Returns:
        The participants with their resting run's ``acq``, ``meanFD`` and ``fmriExclude``, and its series as
        ``[subject, volume, region]``. Every fifth resting run is flagged, and every run of the other task.
    """
    rng = np.random.default_rng(0)
    acqs = [acq for acq, count in acq_counts.items() for _ in range(count)]
    indices = np.arange(len(acqs))
    table = pd.DataFrame(
        {
            "participant_id": (1000393599 + 1234567 * indices).astype(str),
            "study": "PNC",
            "study_site": "PNC1",
            "session_id": "PNC1",
            "wave": 1,
            "age": rng.uniform(8, 23, len(acqs)).round(2),
            "sex": np.resize(["Female", "Male"], len(acqs)),
            "p_factor_mcelroy_harmonized_all_samples": rng.normal(size=len(acqs)).round(3),
        }
    )
    runs = table[["participant_id", "session_id"]].assign(
        task="rest",
        run="",
        acq=acqs,
        meanFD=rng.uniform(0.03, 0.4, len(acqs)).round(4),
        medianFD=0.1,
        fmriExclude=(indices % 5 == 0).astype(int),
    )
    series = rng.normal(size=(len(acqs), volume_count, region_count))
    series[..., 1] += series[..., 0] * table["age"].to_numpy()[:, None] / 15
    series = series.round(6)
    scanned = runs[runs["acq"].notna()]
    for index, run in scanned.iterrows():
        for name, scan in ((f"task-rest_acq-{run['acq']}", series[index]), ("task-frac2back", series[index, :, ::-1])):
            path = write_pnc_run(data_root, "xcpd", run["participant_id"], scan, name)
            next(path.parent.glob(f"*{name}_outliers.tsv")).unlink()
    root = data_root / "PNC"
    table.to_csv(root / "study-PNC_desc-participants.tsv", sep="\t", index=False)
    other_runs = scanned.assign(task="frac2back", acq="", meanFD=9.0, fmriExclude=1)
    pd.concat([other_runs, scanned]).to_csv(root / "study-PNC_desc-functional_qc.tsv", sep="\t", index=False)
    return table.join(runs[["acq", "meanFD", "fmriExclude"]]), series


def create_athena_labels(region_count: int) -> list[int]:
    return [label for label in range(1, region_count + 3) if label not in (2, 5)]


def _select_study(source: Simulated, name: str, regions: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
    table = source.table()
    rows = (table["study"] == name).to_numpy()
    return table[rows].reset_index(drop=True), source.series()[rows][..., regions].astype(float).round(6)


def _write_adhd200_table(
    data_root: Path, source: Simulated
) -> tuple[pd.DataFrame, np.ndarray, np.ndarray, list[str], Path]:
    # The two regions that this atlas lacks have no planted edge.
    planted = np.concatenate(list(source.planted_edges().values()))
    unplanted_regions = np.setdiff1d(
        np.arange(source.regions), np.array(source.atlas().get_edge_endpoints())[:, planted]
    )
    regions = np.random.default_rng(0).permutation(np.setdiff1d(np.arange(source.regions), unplanted_regions[:2]))
    rows, series = _select_study(source, "adhd", regions)
    ids = [str(10001 + row) for row in range(len(rows))]
    table = pd.DataFrame(
        {
            "ScanDir ID": ids,
            "Site": rows["site"].str.removeprefix("site"),
            "Gender": rows["sex"].astype(int),
            "Age": rows["age"],
            "DX": rows["case"] * (1 + rows.index % 3),
            "fold": rows["fold"],
        }
    )
    unscanned = table.iloc[:1].assign(**{"ScanDir ID": "9999999", "DX": "pending"})
    path = data_root / "ADHD200" / "adhd200_preprocessed_phenotypics.tsv"
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.concat([table, unscanned]).to_csv(path, sep="\t", index=False)
    return rows, series, regions, ids, path


def edit_table(path: Path, row: int, changes: dict[str, str]) -> None:
    separator = "\t" if path.suffix == ".tsv" else ","
    table = pd.read_csv(path, sep=separator, dtype=str, keep_default_na=False)
    table.loc[row, list(changes)] = list(changes.values())
    table.to_csv(path, sep=separator, index=False)
