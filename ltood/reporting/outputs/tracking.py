"""Weights & Biases. Nothing that goes wrong there may cost a run, and wandb is imported only to log."""

import io
import os
import shlex
import uuid
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lightning.pytorch.loggers import Logger, WandbLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities import rank_zero_only
from PIL import Image

from ltood import files
from ltood.reporting.grouping.comparison import Comparison
from ltood.reporting.grouping.runs import METRICS
from ltood.reporting.outputs.text import without_key
from ltood.reporting.tables import decisions, flat
from ltood.runtime.progress import note

if TYPE_CHECKING:
    import wandb

__all__ = ["SafeWandbLogger", "Tracking", "has_credentials", "log_run", "without_key"]

FINISH_SECONDS = 300  # by itself wandb waits for ever for a server that has gone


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


def has_credentials() -> bool:
    import wandb

    return bool(wandb.login(prompt=False, verify=False))


class SafeWandbLogger(WandbLogger):
    """Lightning's logger, except that a failure turns the logging off and leaves the training going.

    It logs from `start` until `finish`, and does nothing outside them.
    """

    def __init__(self, tracking: Tracking, folder: Path) -> None:
        self.project = tracking.project or os.environ.get("WANDB_PROJECT", "ltood")
        super().__init__(save_dir=folder, project=self.project)
        self.tracking = tracking
        self.folder = Path(folder)
        self.mode = tracking.chosen_mode()
        self.run: Any = None
        self.failed = False

    @property
    def is_logging(self) -> bool:
        return self.run is not None and not self.failed

    @property
    def experiment(self) -> Any:
        return self.run if self.is_logging else DummyLogger().experiment

    @property
    def version(self) -> str | None:
        return self.run.id if self.run else None

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.failed:
                note(f"W&B failed ({without_key(error)}). The run goes on, and its results are kept in {self.folder}.")
            self.failed = True

    @rank_zero_only
    def start(self, config: Mapping[str, object]) -> None:
        """Open the W&B run: online if that is wanted and works, and else offline."""
        with self._guarded():
            import wandb

            # In a parent's W&B service, a failed online start would block the offline run of the same id.
            os.environ.pop("WANDB_SERVICE", None)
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
                note(f"W&B: {self.run.url}")
        self.log_hyperparams(dict(config))

    def _open(self, mode: Literal["online", "offline"]) -> None:
        """Start W&B with the id that every attempt at this training has, so that they continue one W&B run.

        An offline attempt records `resume` too. Without it, `wandb sync` starts each attempt at step 0 again.
        """
        import wandb

        id_file = self.folder / "wandb" / "run_id"
        if not id_file.exists():
            files.write(id_file, os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12])
        self.mode = mode
        self.run = wandb.init(
            id=id_file.read_text(),
            resume="allow",
            mode=mode,
            dir=self.folder,
            project=self.project,
            entity=self.tracking.entity,
            name=self.tracking.name or self.folder.absolute().name,
            group=self.tracking.group,
            tags=self.tracking.tags or None,
            settings=wandb.Settings(
                console="off", silent=True, finish_timeout=FINISH_SECONDS, finish_timeout_raises=True
            ),
        )
        self.run.define_metric("trainer/global_step")
        self.run.define_metric("*", step_metric="trainer/global_step", step_sync=True)

    def log_hyperparams(self, params: dict[str, Any] | Namespace) -> None:
        if self.is_logging:
            with self._guarded():
                super().log_hyperparams(params)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self.is_logging:
            with self._guarded():
                super().log_metrics(metrics, step)

    @rank_zero_only
    def finish(self, exit_code: int) -> None:
        if self.run is None:
            return
        with self._guarded():
            attempt = shlex.quote(str(Path(self.run.dir).parent))
            try:
                self.run.finish(exit_code)
            except TimeoutError:
                note(f"W&B did not take all of the run. To try again: wandb sync --include-online {attempt}")
        self.run = None
        if self.mode == "offline" and not exit_code:
            attempts = sorted((self.folder / "wandb").glob("offline-run-*"))
            note(f"W&B logged offline. To upload: wandb login && wandb sync {shlex.join(map(str, attempts))}")


def log_run(logger: Logger, comparison: Comparison, step: int) -> None:
    """Log the one run of `comparison`. Any logger gets its numbers, and W&B also its words, tables and figures."""
    summary = flat.summary(comparison.groups[0].first)
    if not isinstance(logger, WandbLogger):
        logger.log_metrics({key: float(one) for key, one in summary.items() if isinstance(one, int | float)}, step)
        logger.save()
    elif not isinstance(logger, SafeWandbLogger) or logger.is_logging:
        _log_to_wandb(logger.experiment, comparison, summary)


def _log_to_wandb(experiment: "wandb.Run", comparison: Comparison, summary: dict[str, object]) -> None:
    import wandb

    from ltood.reporting.figures.cost import cost_charts
    from ltood.reporting.figures.one_run import run_charts
    from ltood.reporting.figures.style import render

    [group] = comparison.groups
    model = group.first
    identity = {
        "method": group.name,  # it says so if the run stopped early, which keeps it off its method's curve
        "dataset": comparison.data["name"],
        "data_id": comparison.data["id"],
        "hardware": model.hardware or "unknown",
    }
    experiment.config.update(identity, allow_val_change=True)
    experiment.summary.update(summary)
    records = flat.records(comparison)
    columns = ["detector", "ood_set", *METRICS, "id_images", "ood_images"]
    tables = {
        "results": wandb.Table([*columns], [[record[key] for key in columns] for record in records]),
        "classes": wandb.Table(list(decisions.ClassRow._fields), [list(row) for row in decisions.class_rows(model)]),
    }
    for key, table in {
        "keep": decisions.keep_table(model),
        "confusions": decisions.confusion_table(model.results),
    }.items():
        if table:
            tables[key] = wandb.Table([*map(str, table.header)], [[*map(str, row)] for row in table.rows])
    # A line plot reads only the history, so the run's point on its method's curve goes there too.
    experiment.log(tables | {key: summary[key] for key in ("cost/device_hours", "best/auroc") if key in summary})
    figures = {}
    for chart in cost_charts(comparison) + run_charts(model):
        image = Image.open(io.BytesIO(render(chart, "png")))
        figures[f"figures/{chart.key}"] = wandb.Image(image, caption=chart.title)
    experiment.log(figures)
