"""Sentences on the region names and networks that are inferred from reference atlases."""

from collections.abc import Iterator

from neuromtl.report.reading import Run

#: Keyed by the citation as it appears in ``regions.tsv``.
REFERENCES = {
    "Dosenbach et al., 2010": "N. U. F. Dosenbach et al. Prediction of individual brain maturity using fMRI. "
    "Science 329, 1358-1361, 2010.",
    "Seitzman et al., 2020": "B. A. Seitzman et al. A set of functionally-defined brain regions with improved "
    "representation of the subcortex and cerebellum. NeuroImage 206, 116290, 2020.",
}


def describe_anatomy(run: Run) -> Iterator[str]:
    yield from describe_name_source(run)
    yield from describe_network_source(run)


def describe_name_source(run: Run) -> Iterator[str]:
    if source := _read_source(run, "name_source"):
        yield f"Regions were named approximately, after the nearest points of two atlases in MNI space ({source})."


def describe_network_source(run: Run) -> Iterator[str]:
    if source := _read_source(run, "network_source"):
        yield (
            f"Regions were assigned to the network of the nearest points of an atlas in MNI space ({source}), and "
            "were left unassigned where that was distant or ambiguous."
        )


def _read_source(run: Run, column: str) -> str:
    regions = run.read_table("regions.tsv", ["region", column])
    return str(regions[column].iloc[0]) if column in regions else ""
