"""The coordinate atlases that nilearn installs with its package, as labelled points in MNI space."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

CORTEX = "cortex"
CEREBELLUM = "cerebellum"
SEITZMAN = "Seitzman et al., 2020"
DOSENBACH = "Dosenbach et al., 2010"
#: By Seitzman's anatomical label. The hippocampus and amygdala are too small to distinguish with six points.
STRUCTURES = (CORTEX, CORTEX, CORTEX, "medial temporal", "medial temporal", "basal ganglia", "thalamus", CEREBELLUM)
#: Patterns of Dosenbach's cortical names; the first match wins. The cingulate belongs to the adjacent lobe.
LOBE_PATTERNS = {
    "insula": "insula",
    "occipital": "occipital",
    "temporal": "temporal|fusiform",
    "frontal": "FC|ACC|SMA|frontal|precentral",
    "parietal": "parietal|precuneus|cingulate|angular|IP[LS]|TPJ",
}


class ReferencePoints(NamedTuple):
    """``[point, 3]`` MNI ``coordinates`` in millimetres, and their ``[point]`` text ``labels``."""

    coordinates: np.ndarray
    labels: np.ndarray


@cache
def load_networks() -> ReferencePoints:
    """Return Seitzman's 300 points, labelled by functional network."""
    table = pd.read_csv(_get_data_path("seitzman_2018_ROIs_300inVol_MNI_allInfo.txt"), sep=r"\s+")
    return ReferencePoints(table[["x", "y", "z"]].to_numpy(float), table["netName"].to_numpy(str))


@cache
def load_structures() -> ReferencePoints:
    """Return Seitzman's 300 points, labelled with ``STRUCTURES``."""
    indices = np.loadtxt(_get_data_path("seitzman_2018_ROIs_anatomicalLabels.txt"), int, skiprows=1)
    return ReferencePoints(load_networks().coordinates, np.array(STRUCTURES)[indices])


@cache
def load_lobes() -> ReferencePoints:
    """Return Dosenbach's cortical points and their mirror images, labelled by lobe or by a border between lobes."""
    table = pd.read_csv(_get_data_path("dosenbach_2010.csv"))
    lobes = table["name"].map(
        lambda name: next((lobe for lobe, pattern in LOBE_PATTERNS.items() if re.search(pattern, name)), "")
    )
    # Dosenbach's names cross two borders: some premotor points are named parietal, and some temporal ones occipital.
    is_central = (table["network"] == "sensorimotor") & lobes.isin(["frontal", "parietal"])
    is_ventral = (lobes == "occipital") & (table["y"] > -65) & (table["z"] < 0)
    table = table.assign(lobe=lobes.mask(is_central, "pericentral").mask(is_ventral, "occipitotemporal"))[lobes != ""]
    coordinates = table[["x", "y", "z"]].to_numpy(float)
    return ReferencePoints(np.vstack([coordinates, coordinates * (-1, 1, 1)]), np.tile(table["lobe"].to_numpy(str), 2))


def _get_data_path(name: str) -> Path:
    # nilearn's fetchers read the same files, but importing nilearn.datasets takes about a second.
    package = find_spec("nilearn")
    assert package and package.origin
    return Path(package.origin).parent / "datasets" / "data" / name
