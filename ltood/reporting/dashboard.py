"""The saved W&B workspace. Its panels name only keys that `tracking.summary` and the training log."""

from typing import Any

import wandb_workspaces.reports.v2 as wr
import wandb_workspaces.workspaces as ws
from wandb_workspaces.workspaces import _api

from ltood.detectors import DEFAULT

VIEW = "nw-ltood-v"  # a fixed name is how a later call finds the view to update


def _bars(title: str, keys: list[str]) -> Any:
    return wr.BarPlot(title=title, metrics=[wr.SummaryMetric(key) for key in keys], max_runs_to_show=50)


def _cost(title: str, key: str) -> Any:
    legend = "${config:method} on ${config:dataset}, ${config:hardware}"
    x, y = wr.SummaryMetric("cost/device_hours"), wr.SummaryMetric(key)
    return wr.ScatterPlot(title=title, x=x, y=y, log_x=True, legend_template=legend)


def build_workspace(entity: str, project: str) -> Any:
    sections = {
        "Cost against AUROC": [
            _cost("Device-hours against the best of the paper's six scores", "best/auroc"),
            _cost("Device-hours against HPM", "hpm/auroc"),
            _bars("LES (compare within one data set and hardware)", ["les"]),
        ],
        "Detectors": [
            _bars("Mean AUROC", [f"{name}/auroc" for name in DEFAULT]),
            _bars("FPR95: ID rejected when 95% of OOD is caught", [f"{name}/fpr95" for name in DEFAULT]),
            wr.WeavePanelSummaryTable(table_name="results"),
        ],
        "Tail classes": [
            *(
                _bars(f"ID rejected by {name} (%)", [f"{name}/shots/{g}/rejected" for g in ("many", "medium", "few")])
                for name in ("fusion", "hpm")
            ),
            _bars("Accuracy", [f"accuracy/{group}" for group in ("all", "many", "medium", "few")]),
        ],
        "Training": [
            wr.LinePlot(title=key, x="epoch", y=[key])
            for key in ("train/loss", "train/lr", "val/accuracy", "val/auroc")
        ],
        "Figures": [wr.MediaBrowser(media_keys=[f"figures/{key}"]) for key in ("roc", "scores", "rejection")],
    }
    runs = ws.RunsetSettings(
        order=[ws.Ordering(ws.Summary("les"), ascending=False)],
        # Not grouped: a group would be one point, and would average runs of different recipes.
        pinned_columns=[f"config:{key}.value" for key in ("dataset", "method", "hardware")] + ["summary:les"],
    )
    panels = [ws.Section(name=name, panels=panels, is_open=True) for name, panels in sections.items()]
    return ws.Workspace(entity=entity, project=project, name="ltood", sections=panels, runset_settings=runs)


def serialise(workspace: Any) -> dict[str, Any]:
    """What the server would be sent."""
    return workspace._to_model().spec.model_dump(mode="json", by_alias=True, exclude_none=True)


def save(workspace: Any) -> str:
    """Create the view, or replace the one that an earlier call made. Returns its URL."""
    workspace._internal_name = VIEW
    try:
        workspace._internal_id = _api.fetch_view(workspace.entity, workspace.project, VIEW).id
    except ValueError as error:
        if "not found in project" not in str(error):
            raise
    return workspace.save().url
