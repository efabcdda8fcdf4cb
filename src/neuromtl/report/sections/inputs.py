"""The methods paragraph's sentences on the atlas, the connectivity measure and the ``log_views`` features."""

from collections.abc import Iterator
from typing import Any

from neuromtl.statistics.findings import join_names
from neuromtl.statistics.run_metrics import InputSummary

ATLASES = {
    "abide-cc200": "the CC200 atlas (Craddock et al., 2012)",
    "abide-cc400": "the CC400 atlas (Craddock et al., 2012)",
    "athena-cc200": "the Athena pipeline's CC200 atlas (Craddock et al., 2012)",
    "abide-aal": "the Automated Anatomical Labeling atlas",
    "abide-dosenbach160": "the Dosenbach 160 atlas",
    "abide-ez": "the Eickhoff-Zilles atlas",
    "abide-ho": "the Harvard-Oxford atlas",
    "abide-tt": "the Talairach-Tournoux atlas",
}
MEASURES = {
    "series": "the Pearson correlations between the time series of {regions}",
    "matrices": "the supplied matrix of correlations between {regions}",
    "both": "the correlations between {regions}, as supplied or by Pearson's r from time series",
    "weights": "the supplied matrix of connection weights between {regions}",
    "plain": "a table of {size:,} features",
}
LOGARITHM = "the edges of the matrix logarithm of the correlations{how} shrunk towards the identity by {shrinkage}"
VIEWS = {
    "edges": LOGARITHM.replace("{how}", ","),
    "scaled_volumes": LOGARITHM.replace("{how}", ", taken with every volume scaled to the same length and"),
    "magnitudes": "those edges' absolute values",
    "diagonal": "the logarithm's diagonal",
    "autocorrelation": "each region's lag-1 autocorrelation",
    "amplitude": "each region's log standard deviation",
    "weights": "the weights' inverse hyperbolic sines, scaled together in each training set",
    "plain": "those features, each standardised in each training set",
}


def describe_measures(inputs: list[InputSummary], data: dict[str, Any], reads_series: bool = False) -> Iterator[str]:
    """Yield methods sentences on each input's measure and atlas, and ABIDE's pipeline. ``data`` is the data config."""
    phrases = [_describe_measure(summary, reads_series) for summary in inputs]
    if len(phrases) > 1:
        numbered = "; ".join(f"({number}) {phrase}" for number, phrase in enumerate(phrases, 1))
        yield f"Each subject had {len(phrases)} inputs: {numbered}."
    else:
        yield f"Each subject was described by {phrases[0]}."
    if data.get("name") == "abide" and not data.get("inputs"):
        filtered, regressed = ("with" if data[key] else "without" for key in ("band_pass", "global_signal_regression"))
        yield (
            f"The series came from the C-PAC pipeline, {filtered} band-pass filtering and {regressed} global "
            "signal regression."
        )


def _describe_measure(summary: InputSummary, reads_series: bool) -> str:
    atlas = f" of {ATLASES.get(summary.atlas, 'the atlas ' + summary.atlas)}" if summary.atlas else ""
    phrase = "the time series of {regions}" if reads_series else MEASURES[summary.measure]
    return phrase.format(size=summary.size, regions=f"{summary.size:,} regions{atlas}")


def describe_views(inputs: list[InputSummary], features: dict[str, Any]) -> Iterator[str]:
    """Yield methods sentences on the views that each of ``inputs`` gave. ``features`` is the ``log_views`` config."""
    shrinkage = join_names([str(value) for value in features["shrinkage"]])
    for number, summary in enumerate(inputs, 1):
        phrases = [VIEWS[name].format(shrinkage=shrinkage) for name in summary.views or ()]
        qualifier = f" of input {number}" if len(inputs) > 1 else ""
        if phrases and (first := [item.views for item in inputs].index(summary.views) + 1) < number:
            yield f"Input {number} had the same views as input {first}."
        elif len(phrases) > 1:
            yield f"The features{qualifier} were {len(phrases)} views: {'; '.join(phrases[:-1])}; and {phrases[-1]}."
        elif phrases:
            yield f"The features{qualifier} were {phrases[0]}."
        else:
            yield f"Input {number} was not used."
    if any(summary.measure not in ("weights", "plain") for summary in inputs):
        yield "Each view of a scan was centred and scaled to a fixed length within its subject."
    if any(summary.views for summary in inputs[1:]):
        yield f"Each input after the first had {features['other_inputs']} times the first one's weight."
