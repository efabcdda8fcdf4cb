"""Connects pretrained runs to a new cohort without leakage, to use their predictions as a prior or to fine-tune one."""

from dataclasses import replace

import numpy as np

from neuromtl.data.cohort import Cohort
from neuromtl.errors import InputError
from neuromtl.features.base import Features
from neuromtl.features.pretrained import Pretrained
from neuromtl.models.linear.centralized_ridge import CentralizedRidge
from neuromtl.models.networks.finetuning import Finetune, get_module_model
from neuromtl.models.networks.torch_model import TorchModel
from neuromtl.study.borrowing import compute_source_predictions, identify_run_in_errors
from neuromtl.study.design import Design
from neuromtl.study.outputs.saved_model import SavedModel
from neuromtl.study.outputs.value_ranges import check_unit

OVERLAP_REASON = "in the pretraining set, or related to a subject who is"


def exclude_pretraining_subjects(cohort: Cohort, design: Design) -> Cohort:
    """Return ``cohort`` without any pretrained model's training subjects and relatives; unchanged if there is none.

    For fine-tuning it is in that model's regions. ``InputError`` if no subject remains or the design is incompatible.
    """
    models = design.pretrained
    is_finetuning = isinstance(design.model, Finetune), isinstance(design.features, Pretrained)
    if not models and not any(is_finetuning):
        return cohort
    if not models or not (all(is_finetuning) or (design.borrows and not any(is_finetuning))):
        raise InputError(
            f"model={design.model.name} and features={design.features.name} cannot be used "
            f"{'with' if models else 'without'} a pretrained run. Fine-tuning takes experiment=finetune "
            "and pretrained=RUN, with no other features or model. Borrowing takes pretrained=RUN with "
            "model=centralized_ridge and any features except features=pretrained."
        )
    if not design.borrows:
        if len(models) > 1:
            raise InputError(
                f"pretrained lists {len(models)} runs; expected 1 for fine-tuning. Set pretrained to one run, or "
                "borrow from all of them with model=centralized_ridge."
            )
        return _exclude_model_subjects(cohort, design, models[0])
    # A class may start from a binary task of the same name, which prepare_cohort would refuse.
    checked_cohort = replace(cohort, tasks=tuple(task for task in cohort.tasks if not task.kind.is_multiclass))
    table = cohort.inclusion_table.copy()
    notes = list(cohort.notes)
    keep_mask = np.ones(len(cohort), bool)
    # Every model checks the whole cohort, since a subject whom one model excludes can identify a family to another.
    for number, model in enumerate(models, 1):
        with identify_run_in_errors(number, len(models)):
            matched = _exclude_model_subjects(checked_cohort, design, model)
        keep_mask &= cohort.subjects["subject"].isin(matched.subjects["subject"]).to_numpy()
        table.loc[table["used"], ["used", "reason"]] = matched.inclusion_table[["used", "reason"]]
        prefix = f"Pretrained run {number}: " if len(models) > 1 else ""
        notes += [prefix + note for note in matched.notes if note not in cohort.notes]
    if not keep_mask.any():
        raise InputError(
            f"Every subject is excluded by one of the {len(models)} runs in pretrained, so none can be scored. "
            "Remove the runs that were trained on these subjects."
        )
    return replace(cohort if keep_mask.all() else cohort.take(keep_mask), inclusion_table=table, notes=tuple(notes))


def _exclude_model_subjects(cohort: Cohort, design: Design, pretrained: SavedModel) -> Cohort:
    """Return ``cohort`` in the regions of ``pretrained``, without its training subjects and their relatives."""
    if design.borrows and pretrained.skill is None:
        raise InputError(
            "The pretrained model lacks the cross-validation results that model=centralized_ridge needs to weight its "
            "predictions. Set pretrained to the whole directory of a run that was not trained with cv=holdout "
            "or recalibrated."
        )
    module_model = get_module_model(pretrained.model)
    if design.borrows and isinstance(module_model, TorchModel):
        raise InputError(
            "model=centralized_ridge cannot borrow from a pretrained run of model=torch, since the new model would "
            "need that network's code. Fine-tune it with experiment=finetune, or borrow from a built-in model."
        )
    if not design.borrows and module_model is None and "input" not in pretrained.fits[0]["state"]:
        raise InputError(
            f"pretrained is a {pretrained.model.name} model, which has no shared layers to freeze. Use a run of a "
            "network other than single_task, or borrow its scores with model=centralized_ridge."
        )
    column = pretrained.data.get("group") or ""
    has_groups = cohort.origin.get("group") or cohort.metadata_columns.get("group", "").casefold() == column.casefold()
    if column.casefold() in set(map(str.casefold, cohort.columns)) - {""} and not has_groups:
        raise InputError(
            f"The pretrained run grouped families by {column}, a column of this table too. Set data.group={column}, "
            "so that relatives of its subjects are not scored, or rename the column if it means something else here."
        )
    by_position = design.borrows or design.align == "position"
    matched, overlap_mask = pretrained.prepare_cohort(cohort, by_position, design.check_resemblance)
    if overlap_mask is None:
        raise InputError(
            "The pretrained model has no record of its training scans, so overlapping subjects could inflate its "
            "scores. Set pretrained to a complete copy of its model directory."
        )
    if overlap_mask.all():
        raise InputError(
            "Every subject was in the pretraining set, so none can be scored. Pretrain on other subjects, or use "
            "experiment=mmoe_finetune, which pretrains in each fold without that fold's test subjects."
        )
    for name in sorted(pretrained.get_used_metadata(matched) & pretrained.metadata_ranges.keys()):
        values = matched.subjects.reindex(columns=[name])[name].to_numpy(float)
        remedy = f"use a pretrained run whose features do not read {name}"
        check_unit(f"The covariate {name}", values, pretrained.metadata_ranges[name], remedy, fits_intercept=False)
    if overlap_mask.any():
        note = f"{overlap_mask.sum():,} subjects are left out because they are {OVERLAP_REASON}."
        matched = matched.leave_out(overlap_mask, OVERLAP_REASON).add_notes(note)
    return matched


def attach_pretrained_model(cohort: Cohort, design: Design) -> tuple[Design, list[str]]:
    """Return ``design`` with the predictions or layers of ``design.pretrained``, if any, and notes for the user."""
    if design.pretrained and isinstance(design.model, CentralizedRidge):
        source_predictions, notes = compute_source_predictions(design.pretrained, cohort)
        return replace(design, model=design.model.attach_source_predictions(source_predictions)), notes
    if not design.pretrained or not isinstance(design.model, Finetune) or not isinstance(design.features, Pretrained):
        return design, []
    (pretrained,) = design.pretrained
    source = get_module_model(pretrained.model)
    retraining, adding = "Retraining the tower of", "Adding a gate and a tower for"
    if source is not None:
        retraining, adding = "Tuning the output of", "Adding an output for"
    notes = [f"{retraining if task in pretrained.tasks else adding} {task.title}." for task in cohort.tasks]
    fit = pretrained.fits[0]
    if pretrained.fallback and not pretrained.features.get_supported_mask(cohort).all():
        fit = pretrained.fallback["fits"][0]
        notes.append("These scans lack some of the pretrained network's views, so its edges-only model is fine-tuned.")
    features = design.features.attach_source(Features.build(fit["features"], "features"), fit["learned"])
    model = design.model.attach_source_network(fit["state"], pretrained.tasks, cohort.tasks, source)
    return replace(design, features=features, model=model), notes
