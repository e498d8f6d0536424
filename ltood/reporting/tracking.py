"""Weights & Biases. Nothing that goes wrong there may cost a run, and wandb is imported only to log."""

import io
import os
import re
import shlex
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only
from PIL import Image

from ltood import files
from ltood.evaluation.results import device_hours
from ltood.progress import note
from ltood.reporting.figures import run_charts
from ltood.reporting.html import cost_charts
from ltood.reporting.runs import Run, compare
from ltood.reporting.style import render
from ltood.reporting.tables import METRICS


@dataclass
class Tracking:
    """Weights & Biases.

    Args:
        mode: `auto` follows WANDB_MODE; without it, online if there are credentials and else offline.
        project: By default WANDB_PROJECT, or `ltood`.
        entity: The team or user.
        name: By default the output folder's name.
        group: W&B's group.
        tags: W&B's tags.
    """

    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    project: str | None = None
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    tags: list[str] = field(default_factory=list)

    def chosen_mode(self) -> str:
        return os.environ.get("WANDB_MODE", "auto").replace("dryrun", "offline") if self.mode == "auto" else self.mode


def without_key(message: object) -> str:
    text, key = str(message), os.environ.get("WANDB_API_KEY")
    return re.sub(r"wandb_v\d_\w+|\b[0-9a-f]{40}\b", "***", text.replace(key, "***") if key else text)


def has_credentials() -> bool:
    import wandb

    return bool(wandb.login(prompt=False, verify=False))


class _Absent:
    """Stands in for the run once W&B has failed."""


class SafeWandbLogger(WandbLogger):
    """Lightning's logger, except that a failure turns the logging off and leaves the run going."""

    def __init__(self, tracking: Tracking, folder: Path) -> None:
        project = tracking.project or os.environ.get("WANDB_PROJECT", "ltood")
        options = {"entity": tracking.entity, "group": tracking.group, "tags": tracking.tags or None}
        super().__init__(tracking.name or folder.absolute().name, folder, project=project, **options)  # type: ignore[arg-type]
        del self._wandb_init["anonymous"]  # wandb warns about it, even as None
        self.folder, self.mode, self.failed = folder, tracking.chosen_mode(), False

    @property
    def experiment(self) -> Any:
        return _Absent() if self.failed or self._experiment is None else self._experiment

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.failed:
                note(f"W&B failed ({without_key(error)}). The run goes on, and its results are kept in {self.folder}.")
            self.failed = True

    @rank_zero_only
    def start(self, config: dict[str, Any]) -> None:
        """A resumed run keeps its id, so online it continues the same W&B run."""
        with self.guarded():
            import wandb

            # In a parent's W&B service, a failed online start would block the offline run of the same id.
            os.environ.pop("WANDB_SERVICE", None)
            file = self.folder / "wandb" / "run_id"
            if not file.exists():
                files.write(file, os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12])
            self._wandb_init |= {"id": file.read_text(), "settings": wandb.Settings(console="off", silent=True)}
            try:
                online = self.mode != "offline" and has_credentials()
                if self.mode == "online" and not online:
                    note("W&B has no credentials; run `wandb login`, or set WANDB_API_KEY.")
                self._open("online" if online else "offline")
            except Exception as error:
                note(f"W&B could not start online ({without_key(error)}).")
                wandb.teardown()
                self._open("offline")
            if self.mode == "online":
                note(f"W&B: {self.experiment.url}")
        self.log_hyperparams(config)

    def _open(self, mode: str) -> None:
        self.mode = mode
        self._wandb_init |= {"mode": mode, "resume": "allow" if mode == "online" else None}
        _ = super().experiment

    def log_hyperparams(self, params: Any) -> None:
        with self.guarded():
            super().log_hyperparams(params)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        with self.guarded():
            super().log_metrics(metrics, step)

    @rank_zero_only
    def finish(self, exit_code: int) -> None:
        if self._experiment is None:
            return
        with self.guarded():
            self._experiment.finish(exit_code)
        if self.mode == "offline" and not exit_code:
            runs = " ".join(shlex.quote(str(run)) for run in sorted((self.folder / "wandb").glob("offline-run-*")))
            note(f"W&B logged offline. To upload: wandb login && wandb sync {runs}")


def summary(results: dict[str, Any]) -> dict[str, Any]:
    """The flat keys that train.py and evaluate.py both log. A value that is not known is left out."""
    cost, best = results["cost"], results["best"] or {}
    flat = {"les": results["les"], "best/auroc": best.get("auroc"), "best/detector": best.get("detector")}
    flat |= {f"cost/{key}": cost[key] for key in ("train_seconds", "devices", "device_name")}
    flat["cost/device_hours"] = device_hours(cost)
    flat |= {f"accuracy/{group}": value for group, value in results["accuracy"].items()}
    for label, record in results["detectors"].items():
        flat |= {f"{label}/{key}": value for key, value in record["mean"].items()}
        for kind in ("sets", "ood_groups", "shots"):
            for name, row in record[kind].items():
                flat |= {f"{label}/{kind}/{name}/{key}": value for key, value in (row or {}).items()}
        flat[f"{label}/id_rejected"] = record["threshold"]["id_rejected"]["all"]
        flat[f"{label}/ood_recall"] = record["threshold"]["ood_recall"]["mean"]
    return {key: value for key, value in flat.items() if value is not None}


def log_run(logger: WandbLogger, run: Run) -> None:
    if getattr(logger, "failed", False):
        return
    try:
        import wandb

        results, experiment = run.results, logger.experiment
        identity = {"method": results["method"], "dataset": results["data"]["name"], "data_id": results["data"]["id"]}
        experiment.config.update(identity | {"hardware": run.hardware or "unknown"}, allow_val_change=True)
        experiment.summary.update(summary(results))
        rows = [
            [label, name, *(row[key] for key in METRICS)]
            for label, record in results["detectors"].items()
            for name, row in [("mean", record["mean"]), *record["sets"].items()]
        ]
        media: dict[str, Any] = {"results": wandb.Table(["detector", "ood_set", *METRICS], rows)}
        for chart in cost_charts(compare([run])[0], ()) + run_charts(run):
            media[f"figures/{chart.key}"] = wandb.Image(
                Image.open(io.BytesIO(render(chart, "png"))), caption=chart.title
            )
        experiment.log(media)
    except Exception as error:
        note(f"W&B failed ({without_key(error)}). The results are kept in {run.folder}.")
