"""Save a ready dashboard in a W&B project: ``python dashboards/workspace.py ENTITY [PROJECT]``."""

import argparse

import wandb_workspaces.reports.v2 as panels
from wandb_workspaces.workspaces import Section, Workspace


def sections() -> list[Section]:
    content = {
        "Scores (exploratory when compared across runs)": [
            panels.BarPlot(title="Inner score: choose by this", metrics=["inner_score"]),
            panels.BarPlot(title="Test AUROC or r, mean over tasks", metrics=["test_score"]),
            panels.BarPlot(title="Headline of a sweep: report this", metrics=["headline/test_score"]),
            panels.ScatterPlot(
                title="Test score against seconds",
                x=panels.SummaryMetric("seconds/total"),
                y=panels.SummaryMetric("test_score"),
            ),
        ],
        "While a job runs": [
            panels.LinePlot(title="Share of the work that is done", x="_runtime", y=["progress"]),
            *(
                panels.LinePlot(
                    title=f"{title} by epoch, one group of fits after another: mean and range",
                    x="trainer/global_step",
                    y=[key, f"{key}_min", f"{key}_max"],
                )
                for key, title in {"train/loss": "Training loss", "val/loss": "Validation loss"}.items()
            ),
            panels.LinePlot(title="Test score of each chunk", x="chunk/number", metric_regex="chunk/.+/.+"),
        ],
        "Training": [
            panels.LinePlot(
                title=f"{title}: mean and range over folds",
                x="trainer/global_step",
                y=[f"curves/{curve}/{statistic}" for statistic in ("mean", "min", "max")],
            )
            for curve, title in {"train_loss": "Training loss", "objective": "Objective"}.items()
        ],
        "Figures": [panels.MediaBrowser(media_keys=[f"figures/{name}"]) for name in ("scores", "sites", "connectome")],
        "Tables": [panels.WeavePanelSummaryTable(table_name=f"tables/{name}") for name in ("scores", "edges")],
    }
    return [Section(name=name, panels=own, is_open=True) for name, own in content.items()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entity")
    parser.add_argument("project", nargs="?", default="neuromtl")
    given = parser.parse_args()
    print(Workspace(entity=given.entity, project=given.project, name="neuromtl", sections=sections()).save().url)
