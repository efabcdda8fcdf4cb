"""A methods paragraph, written from the config."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from neuromtl.configs import read_option
from neuromtl.report.blocks import Block, Note, Paragraph, Table
from neuromtl.report.reading import SELECTION_RESULT_COLUMNS, Run
from neuromtl.report.sections import anatomy, cohorts, inputs
from neuromtl.report.sections.optimization import describe_optimization
from neuromtl.report.sections.phrases import FEATURES, MODELS, WEIGHT_PRESERVING_FEATURES
from neuromtl.report.sections.references import REFERENCES
from neuromtl.report.sentences import is_corrected
from neuromtl.statistics.findings import METRIC_NAMES, is_significant, join_names
from neuromtl.statistics.multiplicity import SIGNIFICANCE_LEVEL
from neuromtl.study.outputs.population_text import format_cohort
from neuromtl.study.result_settings import flatten_result_settings
from neuromtl.study.run_folder import DECISION_SCORE_FORMAT

#: What a built-in network reads, if not a feature vector. The config of ``model=torch`` has this as ``input``.
INPUT_KINDS = {"brainnetcnn": "matrix", "brain_transformer": "matrix", "gcn": "matrix", "mean_mlp": "series"}
#: Keys whose single value is a list of layer sizes.
LAYER_KEYS = ("channels", "tower")
#: A longer grid is described by its range.
MAX_GRID_VALUES = 8
CALIBRATION = "Calibration was measured by the mean error and the calibration slope."
PARAGRAPH_BREAK = "\n\n"
FOLDS = {
    "kfold": "stratified {folds}-fold cross-validation",
    "sklearn": "cross-validation with scikit-learn's {splitter}",
    "site": "leaving out one site at a time and averaging over sites",
    "holdout": "testing once on a locked set, the subjects whose {column} is {test}",
    "column": "cross-validation over the folds in the column {column}",
}


def build_study_methods(run: Run) -> Iterator[Block]:
    config = run.config
    subjects = cohorts.cite_cohort(cohorts.summarise_subjects(run))
    sentences = [
        f"In {subjects}, we predicted {cohorts.format_targets(run)}, using neuromtl "
        f"{config['provenance']['versions']['neuromtl']} and seed {config['seed']}.",
        *_describe_auxiliary_tasks(run),
        *_describe_features(run),
        PARAGRAPH_BREAK,
        *describe_model(config),
        *_describe_borrowing(run),
        *_describe_transfer(run),
        *_describe_selection(run),
        *_describe_validation(run),
    ]
    yield from _create_blocks(run, " ".join(sentences))


def _describe_auxiliary_tasks(run: Run) -> Iterator[str]:
    if names := run.metrics.methods and run.metrics.methods.auxiliary:
        yield f"The model was also trained on auxiliary targets, which were not scored: {join_names(names)}."


def build_evaluation_methods(run: Run) -> Iterator[Block]:
    sentences = list(cohorts.describe_evaluated_model(run))
    if run.metrics.recalibration:
        sentences.append(
            "An intercept, a slope with a normal prior (mean 1, SD 0.5) and conformal intervals were fitted to the new "
            "subjects, and cross-validated in 10 folds that kept families together. r and AUROC were computed from "
            "the outputs before this recalibration."
        )
    if summaries := cohorts.list_inputs(run):
        sentences += inputs.describe_measures(summaries, run.config.get("data", {}))
        sentences += cohorts.describe_pipelines(run.config.get("data", {}))
    if run.metrics.assessment:
        sentences += [
            "The 95% intervals are those of an independent test set, and are conditional on the model.",
            CALIBRATION,
            *_describe_classes(run),
            *_describe_subgroups(run),
            *_describe_visits(run),
            *_describe_baselines(run, "by cross-validation within these subjects"),
        ]
    yield from _create_blocks(run, " ".join(sentences))


def _describe_subgroups(run: Run) -> Iterator[str]:
    if columns := list(next(iter(run.metrics.subgroups.values()), ())):
        yield (
            f"The same predictions were scored by {join_names(columns)}, and each group was compared with the largest, "
            "without correction for the number of comparisons."
        )


def _describe_prediction_intervals(run: Run) -> Iterator[str]:
    outputs = dict.fromkeys(
        "set of classes" if task.kind.is_classification else "prediction interval"
        for task in run.tasks
        if task.name in run.metrics.coverage
    )
    if outputs:
        yield (
            f"Each subject received a conformal {run.config['coverage'] * 100:g}% {' or '.join(outputs)}, from the "
            "errors of held-out predictions within the training set."
        )


def _describe_visits(run: Run) -> Iterator[str]:
    if any(assessment.visits for assessment in run.metrics.assessment.values()):
        yield (
            "Repeated scans were also scored between people, by their means, and within people if the target changed. "
            "The reliability of predictions across visits was measured by ICC(1,1)."
        )


def _describe_brain_age(run: Run) -> Iterator[str]:
    results = [*run.metrics.assessment.values(), run.metrics.overall]
    if any(result and result.brain_age for result in results):
        yield (
            "The brain-age gap was the predicted age minus a linear function of age, fitted to the training subjects' "
            "held-out predictions. Groups' gaps were compared by a regression with cluster-robust errors, "
            "adjusted for a cubic in age, and for sex and site unless they defined the groups."
        )


def build_comparison_methods(run: Run) -> Iterator[Block]:
    yield from _create_blocks(
        run,
        "The runs were scored on the same subjects and folds. Their paired differences were tested with a t-test "
        "on the subjects' influences, allowing for the overlap between training sets (Nadeau and Bengio, 2003), and "
        "p-values were adjusted over all the tests by Holm's method.",
    )


def _create_blocks(run: Run, text: str) -> Iterator[Block]:
    for citation in (*cohorts.CITATIONS.values(), "Craddock et al., 2012"):
        # A cohort or atlas is cited at its first mention only.
        before, first, after = text.partition(f" ({citation})")
        text = before + first + after.replace(f" ({citation})", "")
    yield Paragraph(text)
    yield from (Note(reference) for citation, reference in REFERENCES.items() if citation in text)
    settings = [
        [key, _format_setting(value)]
        for key, value in flatten_result_settings(run.config).items()
        if value not in (None, [])
    ]
    yield Table(["Key", "Value"], settings, "Settings")


def _format_setting(value: Any) -> str:
    if isinstance(value, dict):
        return "(" + ", ".join(f"{key}: {_format_setting(item)}" for key, item in value.items()) + ")"
    return ", ".join(map(_format_setting, value)) if isinstance(value, list) else str(value)


def _format_value(value: Any, conjunction: str = "or") -> str:
    if not isinstance(value, list):
        return f"{value:.12g}" if isinstance(value, float) else str(value)
    if len(value) > MAX_GRID_VALUES and all(isinstance(item, int | float) for item in value):
        return f"{min(value):.3g} to {max(value):.3g} ({len(value)} values)"
    return join_names([str(item) if isinstance(item, list) else _format_value(item) for item in value], conjunction)


def _is_flat(values: list[Any]) -> bool:
    return not any(isinstance(value, list) for value in values)


def _get_input_kind(model: dict[str, Any]) -> str:
    return model["input"] if model["name"] == "torch" else INPUT_KINDS.get(model["name"], "vector")


def _format_option(phrases: dict[str, str], group: dict[str, Any], default: str = "{name}") -> str:
    conjunction = "and" if group["name"] in ("tangent_views", "log_views") else "or"
    values = {key: _format_value(value, conjunction) for key, value in group.items()}
    return phrases.get(group["name"], default).format_map(values)


def reads_series(run: Run) -> bool:
    """Return whether ``run`` trained a model that reads time series."""
    return "model" in run.config and _get_input_kind(run.config["model"]) == "series"


def _describe_features(run: Run) -> Iterator[str]:
    features = run.config["features"]
    summaries = cohorts.list_inputs(run)
    if summaries:
        yield from inputs.describe_measures(summaries, run.config.get("data", {}), reads_series(run))
        yield from cohorts.describe_pipelines(run.config.get("data", {}))
    if reads_series(run):
        volumes = run.config["model"].get("volumes")
        length = f"of {volumes} volumes" if volumes else "of a length that 90% of the training series reached"
        yield (
            f"The model read each region's standardised time series, in windows {length}. "
            "A subject's prediction was the mean over windows."
        )
    elif any(summary.views for summary in summaries):
        yield from inputs.describe_views(summaries, features)
    elif summaries and summaries[0].measure == "weights" and features["name"] in WEIGHT_PRESERVING_FEATURES:
        yield "The features were those weights."
    elif summaries and features["name"] == "pearson" and summaries[0].measure != "plain":
        yield (
            "The features were those correlations."
            if len(summaries) == 1
            else "The features were input 1's correlations."
        )
    elif (run.directory.path / "regions.tsv").is_file():
        yield _format_option(FEATURES, features, "The features were those of {name}.")
    if features.get("combat"):
        yield "Sites were harmonised with ComBat (Johnson et al., 2007)."
    if features.get("confounds"):
        yield f"We regressed {join_names(features['confounds'])} out of every feature."
    if features.get("covariates"):
        yield f"The inputs also held {join_names(features['covariates'])}."
    if features.get("span"):
        yield "Features were projected on the span of the training subjects."


def describe_model(config: dict[str, Any]) -> Iterator[str]:
    model = config["model"]
    # A list of lists is formatted as a grid of layer sizes.
    layers = {key: [model[key]] for key in LAYER_KEYS if isinstance(model.get(key), list) and _is_flat(model[key])}
    network = {"network": str(model.get("network")).rpartition(":")[2]}
    yield f"The model was {_format_option(MODELS, model | layers | network)}."
    if model["name"] == "torch":
        if parameters := model["parameters"]:
            arguments = "; ".join(f"{name}: {_format_value(value)}" for name, value in parameters.items())
            yield f"Its arguments were {arguments}."
        if model["module"]:
            yield f"Its loss was that of {model['module'].rpartition(':')[2]}."
        if model["input"] == "vector":
            yield "It read each subject's features as a vector."
    if _get_input_kind(model) == "matrix":
        yield "It read each subject's features as a region-by-region matrix."
    if model.get("relative"):
        yield "Gamma is a fraction of the smallest value that zeroes every weight."
    if "learning_rate" in model:
        # A run of an earlier release lacks some of these keys, and was trained with their defaults.
        model = read_option("model/_network") | model
        texts = {key: _format_value(value) for key, value in model.items()}
        yield from describe_optimization(model, texts, config["trainer"]["max_epochs"])
    if config["ensemble"] > 1:
        yield f"Predictions were averaged over {config['ensemble']} seeds."
    if config["class_weight"] == "balanced":
        yield "Classes were weighted equally."


def _describe_borrowing(run: Run) -> Iterator[str]:
    if any(assessment.borrowing for assessment in run.metrics.assessment.values()):
        yield (
            "Borrowing from pretraining was allowed: a task started from a pretrained model's score for the same "
            "target or, lacking one, could use its other scores. The same folds were also run without borrowing."
        )
    yield from cohorts.describe_pretraining(run)


def _describe_transfer(run: Run) -> Iterator[str]:
    sources = run.read_table("transfer.tsv", ["source"])
    if len(sources) and not sources["source"].str.startswith("pretrained ").all():
        yield (
            "Each task's score also received a weighted sum of the scores that other targets' models gave the same "
            "scan. The weights came from a Bayesian linear regression of the task's held-out residuals within each "
            "training set, on those scores that clearly predicted their own targets. A test subject's other targets "
            "were never inputs."
        )
    if any(assessment.multi_task for assessment in run.metrics.assessment.values()):
        baseline = "retrained alone" if run.config.get("compare_single_task") else "without that sum"
        yield f"A task's gain is the paired difference from its score {baseline}, on the same folds."


def _describe_inner_predictions(run: Run) -> str:
    if run.metrics.inner_score and run.metrics.inner_score.leaves_out:
        return "predictions that left out each training subject, with any relatives, in turn"
    if run.metrics.inner_score and run.metrics.inner_score.has_one_fold:
        return f"the held-out predictions of one of {run.config['cv']['inner_folds']} inner folds"
    return f"the held-out predictions of {run.config['cv']['inner_folds']} inner folds"


def _list_grids(run: Run) -> list[str]:
    candidates = run.read_table("selection.tsv")
    return [name for name in candidates if name not in SELECTION_RESULT_COLUMNS and candidates[name].nunique() > 1]


def describe_tuning(run: Run) -> Iterator[str]:
    """Yield sentences on the hyperparameters that were chosen within each training set, if any."""
    config = run.config
    grids = _list_grids(run)
    if "coupling" in grids and config["model"]["name"] == "centralized_ridge":
        yield (
            "Tasks that measure the same quantity shared a centre (after Zhu et al., 2018), with a coupling of "
            f"{_format_value(config['model']['coupling'])}."
        )
    if grids:
        criteria = dict.fromkeys(
            "the correlation between score and label" if task.kind.is_classification else "R²" for task in run.tasks
        )
        criterion = next(iter(criteria))
        if len(criteria) > 1:
            criterion = "R² for continuous targets and the correlation between score and label for classes"
        names = join_names([name.rpartition(".")[2].replace("_", " ") for name in grids])
        yield (
            f"Within each training set, {names} {'were' if len(grids) > 1 else 'was'} chosen by "
            f"{criterion}, from {_describe_inner_predictions(run)}."
        )


def _describe_selection(run: Run) -> Iterator[str]:
    yield from describe_tuning(run)
    if not any(task.kind.is_classification for task in run.tasks) or run.metrics.methods is None:
        return
    if run.metrics.methods.calibrated:
        source = "the same predictions" if _list_grids(run) else _describe_inner_predictions(run)
        yield f"Scores were calibrated into probabilities by Platt scaling (Platt, 1999) on {source}."
    else:
        yield "Probabilities were the model's own, without calibration."
    yield from describe_threshold(run)


def describe_threshold(run: Run) -> Iterator[str]:
    if any(task.kind.has_single_threshold for task in run.tasks):
        threshold = run.config["threshold"]
        if threshold == "balanced":
            threshold = "a threshold chosen within the training set for balanced accuracy"
        yield f"A subject was classified as a case if the predicted probability exceeded {threshold}."
    if any(task.kind.is_multiclass for task in run.tasks):
        is_balanced = run.config["threshold"] == "balanced"
        divisor = ", relative to its proportion in the training set" if is_balanced else ""
        yield f"Among more than two classes, the predicted one had the highest probability{divisor}."


def _describe_classes(run: Run) -> Iterator[str]:
    if any(task.kind.is_multiclass for task in run.tasks):
        yield "Each class of a multiclass task was scored against the rest, and AUROC is the mean over classes."
    if any(assessment.class_pairs for assessment in run.metrics.assessment.values()):
        yield "Each pair of classes was also scored among its own subjects (Hand and Till, 2001)."


def describe_splits(run: Run) -> Iterator[str]:
    """Yield sentences on how the training run ``run`` divided its subjects."""
    cv = run.config["cv"]
    repeated = f", repeated {cv['repeats']} times" if cv.get("repeats", 1) > 1 else ""
    yield f"Performance was estimated by {_format_option(FOLDS, cv)}{repeated}."
    populations = run.metrics.populations
    if populations and populations.test:
        training, test = (
            format_cohort(replace(item, source=None)) for item in (populations.training, populations.test)
        )
        yield f"The training set had {training}, and the test set {test}."
    subjects = run.read_table("subjects.tsv", ["used", "group"]).query("used")
    if "group" in subjects and subjects["group"].duplicated().any():
        yield "Scans known to belong together, such as one person's, were never divided between training and testing."
    yield "No step that learns from data saw the subjects that it was tested on."


def _describe_validation(run: Run) -> Iterator[str]:
    cv = run.config["cv"]
    yield PARAGRAPH_BREAK
    yield from describe_splits(run)
    yield from _describe_classes(run)
    if cv["name"] == "holdout":
        yield "The 95% intervals are conditional on the trained model."
        yield CALIBRATION
    else:
        if run.config["provenance"]["format"] >= DECISION_SCORE_FORMAT:
            names = list(dict.fromkeys(METRIC_NAMES[task.kind.primary_metric] for task in run.tasks))
            names = ["Pearson's r" if name == "r" else name for name in names]
            yield (
                f"{join_names(names)} {'were' if len(names) > 1 else 'was'} computed from held-out scores that each "
                "fold centred and scaled by its training subjects' scores."
            )
        yield "The 95% intervals allow for the overlap between training sets (Nadeau and Bengio, 2003)."
    if cv.get("train_sizes"):
        yield f"For a learning curve, training was repeated with {_format_value(cv['train_sizes'], 'and')} subjects."
    yield from _describe_subgroups(run)
    yield from _describe_baselines(run, "on the same folds")
    yield PARAGRAPH_BREAK
    yield from _describe_prediction_intervals(run)
    yield from _describe_visits(run)
    yield from _describe_brain_age(run)
    variable = "edge" if _get_input_kind(run.config["model"]) == "series" else "feature"
    yield f"Patterns are each {variable}'s covariance with the model's standardised output (Haufe et al., 2014)."
    yield from anatomy.describe_anatomy(run)
    networks = run.read_table("networks.tsv", ["p_corrected", "target_r"])
    if "p_corrected" in networks:
        tested = "correlation with the target within sites" if "target_r" in networks else "mean pattern"
        yield f"Each pair of networks' {tested} was tested against each permutation's strongest pair."
    if run.config.get("lesions"):
        yield "The cross-validation was repeated on the same folds without each network's regions, and with them alone."


def _describe_baselines(run: Run, protocol: str) -> Iterator[str]:
    assessments = run.metrics.assessment.values()
    if used := list(dict.fromkeys(name for assessment in assessments for name in assessment.covariates.used)):
        yield f"A linear baseline on {join_names(used)} was trained {protocol}."
    if any(assessment.confounding for assessment in assessments):
        yield (
            "Whether predictions depended on each covariate, given the target, was tested by conditional permutation "
            "(after Spisak, 2022), with Holm's correction for the covariates."
        )
    if tests := list(run.metrics.permutations.values()):
        yield f"P-values come from {tests[0].count:,} permutations of the labels within sites."
    is_conclusive = [is_significant(test) is not None for test in tests]
    condition = f" and p was at most {SIGNIFICANCE_LEVEL}" if any(is_conclusive) else ""
    if condition and not all(is_conclusive):
        condition += ", where the permutation test was conclusive"
    yield f"A task was said to beat chance if its whole interval lay above chance{condition}."
    if is_corrected(run.metrics):
        claims = (
            "These tests, and separately those of the gains,"
            if any(item.multi_task for item in assessments)
            else "These tests"
        )
        yield (
            f"{claims} were corrected for the {len(assessments)} tasks by Holm's method, at a family-wise error rate "
            "of 5%. The reported intervals are uncorrected."
        )
