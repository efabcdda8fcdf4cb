"""The 27 items of TRIPOD+AI, in 52 parts. The numbers are the guideline's; the wording is a paraphrase."""

from typing import Literal, NamedTuple


class Item(NamedTuple):
    """A part of an item. ``authors`` is what a run cannot know, and ``scope`` the kind of study that it concerns."""

    number: str
    topic: str
    authors: str
    scope: Literal["development", "evaluation", "both"] = "both"


ITEMS = (
    Item("1", "Title", "Name the kind of study, the people and the target in it."),
    Item("2", "Abstract", "Write it from the guideline's separate list for abstracts."),
    Item("3a", "Background", "Say which health problem this addresses, and what earlier models achieved."),
    Item("3b", "Intended use", "Say who would use the model, for whom, and at which point in care."),
    Item("3c", "Inequalities", "Say which social or demographic groups are known to fare differently."),
    Item("4", "Aims", "State the research question."),
    Item("5a", "Data source", "Say how the cohort arose, why you chose it, and whom it represents."),
    Item("5b", "Dates", "Say when recruitment, and any follow-up, began and ended."),
    Item("6a", "Setting", "Say where the sites are, and how they recruited."),
    Item("6b", "Eligibility", "Give the criteria for entering the cohort."),
    Item("6c", "Treatments", "Report medication and other treatment, and how the analysis dealt with them."),
    Item(
        "7", "Data preparation", "Describe scan preprocessing and quality control, and any difference between groups."
    ),
    Item("8a", "Outcome", "Say how and when each target was measured, why, and whether alike in all groups."),
    Item("8b", "Outcome raters", "If a target is a judgement, describe the raters and their training."),
    Item("8c", "Outcome blinding", "Say whether those raters could see the scans."),
    Item(
        "9a",
        "Choice of predictors",
        "Justify the atlas and the features, and list others that you tried.",
        "development",
    ),
    Item("9b", "Predictors", "Give the scanners, sequences and time of scanning, and any blinding to the target."),
    Item("9c", "Predictor raters", "If scans were rated by eye, describe the raters."),
    Item("10", "Sample size", "Explain why this number is enough, with any calculation."),
    Item("11", "Missing data", "Say why values are missing, and report anyone removed before this run."),
    Item("12a", "Use of the data", "Justify this division of the subjects.", "development"),
    Item("12b", "Predictor transformations", "Add any that you applied before this run.", "development"),
    Item(
        "12c", "Model building", "Justify the model, and report the other runs that informed the choice.", "development"
    ),
    Item("12d", "Handling of sites", "Add any other analysis of differences between sites."),
    Item("12e", "Measures of performance", "Justify them, and add any measure of clinical benefit."),
    Item("12f", "Updating: method", "Add any updating outside this run.", "evaluation"),
    Item("12g", "Computing predictions", "Say where the evaluated model can be obtained.", "evaluation"),
    Item("13", "Class imbalance", "Justify any weighting or resampling."),
    Item("14", "Fairness", "Say which groups matter here, and what you did to treat them fairly."),
    Item("15", "Model output", "Justify any threshold.", "development"),
    Item("16", "Training against test data", "Compare their settings, entry criteria, targets and scans."),
    Item("17", "Ethics", "Name the approving committee, and describe consent or its waiver."),
    Item("18a", "Funding", "Name the funders, and their part in the study."),
    Item("18b", "Competing interests", "Declare each author's."),
    Item("18c", "Protocol", "Link to it, or say that there is none."),
    Item("18d", "Registration", "Give the registry and number, or say that there is none."),
    Item("18e", "Data access", "Say how others can obtain the data."),
    Item("18f", "Code access", "Publish the command, and your own code for preprocessing or models."),
    Item("19", "Involvement of patients and the public", "Describe their part, or say that they had none."),
    Item("20a", "Flow of subjects", "Add the steps from recruitment to the participants table."),
    Item("20b", "Subjects' characteristics", "Add dates, treatments and other relevant variables."),
    Item("20c", "Test against training subjects", "Comment on the differences.", "evaluation"),
    Item("21", "Numbers in each analysis", "Add those of any other analysis."),
    Item("22", "The final model", "Say where it can be obtained, and on which terms.", "development"),
    Item("23a", "Performance", "Report every task, and the subgroups that matter here."),
    Item("23b", "Performance by site", "Comment on any differences."),
    Item("24", "Updating: results", "Add any from outside this run.", "evaluation"),
    Item("25", "Interpretation", "Relate the results to your aims, to earlier work and to fairness."),
    Item("26", "Limitations", "Discuss bias, precision, and whom the results may not apply to."),
    Item("27a", "Poor inputs in practice", "Say what a user should do with a poor or missing scan.", "development"),
    Item("27b", "Demands on users", "Say what users must do, and which skills they need.", "development"),
    Item("27c", "Next steps", "Say which studies would show that the model applies elsewhere."),
)
