"""``evaluate.py``: a saved model applied to a cohort, or runs compared with each other."""

import time
from pathlib import Path
from typing import Any, Literal

from omegaconf import OmegaConf
from pydantic import Field
from rich.console import Console
from rich.text import Text

from neuromtl.cli.comparing import CompareKeys, compare
from neuromtl.cli.gc_tuning import freeze_imported_objects
from neuromtl.cli.loading import CommonKeys
from neuromtl.data.cohort import Source
from neuromtl.errors import InputError
from neuromtl.report.page import write_report
from neuromtl.report.summary import print_summary
from neuromtl.study.outputs.model_files import load_model
from neuromtl.study.predict import EvaluationSettings, evaluate_model
from neuromtl.study.run_folder import RunFolder


class EvaluateKeys(CommonKeys, EvaluationSettings):
    run: str
    network: str | None = Field(exclude=True)
    data: dict[str, Any]
    align: Literal["name", "position"]
    check_resemblance: bool = Field(exclude=True)
    check_ranges: bool = Field(exclude=True)
    report: bool = Field(exclude=True)


def run(config: dict[str, Any]) -> None:
    freeze_imported_objects()
    console = Console(highlight=False)
    compare_keys = {key: config[key] for key in CompareKeys.model_fields}
    config = {key: value for key, value in config.items() if key not in (*compare_keys, "features", "model")}
    if compare_keys["compare"] is not None:
        if config["run"] is not None or "data" in config or config["subgroups"]:
            conflict = "run" if config["run"] is not None else "data" if "data" in config else "subgroups"
            raise InputError(f"compare= applies no model, but {conflict}= is set too. Omit run, data and subgroups.")
        if config["network"] is not None:
            raise InputError(f"compare= applies no model, but network={config['network']} is set too. Omit network.")
        if config["recalibrate"]:
            raise InputError("compare= applies no model, but recalibrate=true is set too. Omit recalibrate.")
        compare(CompareKeys.parse(compare_keys), config["out"], console, bool(config["report"]))
    elif config["run"] is None:
        raise InputError("Neither run nor compare is set. Set run=DIRECTORY to apply a model, or 'compare=[A,B]'.")
    elif compare_keys["metric"] is not None or compare_keys["against_first"]:
        raise InputError(f"metric= and against_first= apply only to compare=, but run={config['run']}. Remove them.")
    else:
        _apply(config, console)


def _check_readable(data: dict[str, Any] | None, run: Path) -> None:
    """Raise InputError if ``data``, the config of ``run``'s cohort, names no files because it was built in Python."""
    if not data or (data.get("name") == "table" and "files" not in data):
        raise InputError(
            f"{run} was trained on a cohort from Python, so it records no files. Specify the data to predict, "
            "as in data=table data.table=new.tsv 'data.files=new/*.tsv'."
        )


def _read_training_keys(run: Path, model_keys: dict[str, Any]) -> dict[str, Any]:
    """Return ``model_keys``, a saved model's ``data`` config, plus any atlas paths in the run's ``config.yaml``."""
    run = run.resolve()
    run_directory = run.parent if run.name == "model" else run
    if not (run_directory / "config.yaml").is_file():
        return model_keys
    run_keys = RunFolder(run_directory).config().get("data", {})

    def restore_atlas(keys: dict[str, Any], recorded: dict[str, Any]) -> dict[str, Any]:
        return {**keys, "atlas": recorded["atlas"]} if "atlas" in recorded else keys

    keys = restore_atlas(model_keys, run_keys)
    if keys.get("inputs") and run_keys.get("inputs"):
        keys = {**keys, "inputs": list(map(restore_atlas, keys["inputs"], run_keys["inputs"]))}
    return keys


def _apply(config: dict[str, Any], console: Console) -> None:
    start_time = time.perf_counter()
    path = Path(str(config["run"])).expanduser()
    model = load_model(path, None if config["network"] is None else str(config["network"]))
    overrides = config.get("data", {})
    if not isinstance(overrides, dict):
        raise InputError(f"data={overrides} is invalid; expected a cohort name, such as data=table, or data keys.")
    if "name" not in overrides:
        trained = RunFolder(path).config()
        _check_readable(trained.get("data"), path)
        if "table" in overrides and trained["data"].get("join"):
            overrides = {"join": None, **overrides}
        config = {
            **config,
            "data": OmegaConf.to_container(OmegaConf.merge(trained["data"], overrides)),
            "data_root": config["data_root"] or trained.get("data_root"),
        }
    keys = EvaluateKeys.parse({**config, "data_root": config["data_root"] or "data"})
    source = Source.build(keys.data, "data")
    trained_keys = {**source.describe(), **_read_training_keys(path, model.data)}
    adapted_source = source.inherit_training_keys(trained_keys, len(model.regions) if model.regions else None)
    cohort = keys.load(adapted_source, console, stage="predict")
    evaluation = evaluate_model(
        model,
        cohort,
        keys.get_output_directory(),
        by_position=keys.align == "position",
        check_resemblance=keys.check_resemblance,
        check_ranges=keys.check_ranges,
        declared_classes=bool(keys.data.get("positive") is not None or keys.data.get("tasks")),
        # A later evaluation of the recalibrated model reads the inherited atlas path from this config.
        config=keys.describe_config(adapted_source if keys.recalibrate else source),
        **keys.model_dump(include=set(EvaluationSettings.model_fields)),
        load_seconds=time.perf_counter() - start_time,
    )
    for note in evaluation.read_results().notes[len(cohort.notes) :]:
        console.print(Text(note), soft_wrap=True)
    if keys.report:
        write_report(evaluation)
    if keys.recalibrate:
        text = f"Scores are cross-validated. Apply the recalibrated model with run={evaluation.path}"
        console.print(Text(text), soft_wrap=True)
    print_summary(evaluation, console)
