"""The saved W&B workspace. Its panels name only keys that `flat.summary` and the training log."""

import wandb_workspaces.reports.v2 as wr
import wandb_workspaces.workspaces as ws
from wandb_workspaces.workspaces import _api

VIEW = "nw-ltood-v"  # a fixed name is how a later call finds the view to update
LEGEND = "${config:row} on ${config:dataset}, ${config:hardware}"


def _bars(title: str, keys: list[str]) -> wr.BarPlot:
    return wr.BarPlot(title=title, metrics=[wr.SummaryMetric(key) for key in keys], max_runs_to_show=50)


def _by_detector(title: str, key: str) -> wr.CustomChart:
    """Draw bars from each run's table `detectors`, so that they cover whichever detectors ran."""
    return wr.CustomChart(
        query={"summaryTable": {"tableKey": "detectors"}},
        chart_name="wandb/bar/v0",  # the preset that `wandb.plot.bar` uses
        chart_fields={"label": "detector", "value": key},
        chart_strings={"title": title},
    )


def _cost(title: str, key: str) -> wr.ScatterPlot:
    """Plot a point for each run, and a line for the best AUROC that each cost has bought."""
    return wr.ScatterPlot(
        title=title,
        x=wr.SummaryMetric("cost/device_hours"),
        y=wr.SummaryMetric(key),
        log_x=True,
        running_ymax=True,
        legend_template=LEGEND,
    )


def _curves() -> wr.LinePlot:
    """Join the points of a method's budgets. Each run logs one."""
    return wr.LinePlot(
        title="Each method's budgets, joined",
        x="cost/device_hours",
        y=["best/auroc"],
        log_x=True,
        aggregate=True,
        groupby=wr.Config("curve"),
        groupby_aggfunc="mean",
        legend_position="south",
    )


def build_workspace(entity: str, project: str) -> ws.Workspace:
    groups = ("all", "many", "medium", "few")
    sections: dict[str, list] = {
        "Cost against AUROC": [
            _cost("Device-hours against the best of the paper's six scores", "best/auroc"),
            _curves(),
            _cost("Device-hours against the default detector", "default/auroc"),
            _bars("LES (compare within one data set and hardware)", ["les"]),
            _bars("Best AUROC, also of models with no comparable cost", ["best/auroc"]),
        ],
        "Accuracy against AUROC": [
            wr.ScatterPlot(
                title=title, x=wr.SummaryMetric("accuracy/all"), y=wr.SummaryMetric(key), legend_template=LEGEND
            )
            for title, key in {
                "The best of the paper's six scores": "best/auroc",
                "The default detector": "default/auroc",
            }.items()
        ],
        "Detectors": [
            _by_detector("Mean AUROC", "auroc"),
            _by_detector("FPR95: ID rejected when 95% of OOD is caught", "fpr95"),
            wr.WeavePanelSummaryTable(table_name="results"),
        ],
        "Classes": [
            _bars("ID rejected by the default detector (%)", [f"default/{group}/rejected" for group in groups]),
            _bars("The most often rejected class (%)", ["default/worst_class_rejected"]),
            _bars("Accuracy", [f"accuracy/{group}" for group in groups]),
            *(wr.WeavePanelSummaryTable(table_name=name) for name in ("classes", "keep")),
        ],
        "Training": [
            wr.LinePlot(title=key, x="epoch", y=[key])
            for key in ("train/loss", "train/lr", "val/accuracy", "val/loss", "val/auroc")
        ],
        "Figures": [wr.MediaBrowser(media_keys=[f"figures/{key}"]) for key in ("roc", "scores", "rejection")],
        "The study, from ltood report --wandb": [
            *(wr.WeavePanelSummaryTable(table_name=f"report/{name}") for name in ("methods", "table")),
            wr.MediaBrowser(media_keys=["report/cost"]),
        ],
    }
    runs = ws.RunsetSettings(
        order=[ws.Ordering(ws.Summary("les"), ascending=False)],
        # Not grouped: a group would be one point, and would average runs of different recipes.
        pinned_columns=[f"config:{key}.value" for key in ("dataset", "row", "hardware")]
        + ["summary:les", "summary:stopped_early"],
    )
    panels = [ws.Section(name=name, panels=panels, is_open=True) for name, panels in sections.items()]
    return ws.Workspace(entity=entity, project=project, name="ltood", sections=panels, runset_settings=runs)


def serialise(workspace: ws.Workspace) -> dict[str, object]:
    """Return what the server would be sent."""
    return workspace._to_model().spec.model_dump(mode="json", by_alias=True, exclude_none=True)


def save(workspace: ws.Workspace) -> str:
    """Create the view, or replace the one that an earlier call made. Returns its URL."""
    workspace._internal_name = VIEW
    try:
        workspace._internal_id = _api.fetch_view(workspace.entity, workspace.project, VIEW).id
    except ValueError as error:
        if "not found in project" not in str(error):
            raise
    return workspace.save().url
