"""Weights & Biases. Nothing that goes wrong there may cost a run, and wandb is imported only to log."""

import io
import os
import shlex
import uuid
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lightning.pytorch.loggers import Logger, WandbLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities import rank_zero_only
from PIL import Image

from ltood import files
from ltood.errors import require
from ltood.reporting.grouping import naming
from ltood.reporting.grouping.comparison import Comparison, stop_phrase
from ltood.reporting.grouping.runs import METRICS
from ltood.reporting.outputs.text import without_key
from ltood.reporting.tables import curves, decisions, flat, methods, ranking
from ltood.reporting.tables.cells import Table
from ltood.runtime.progress import note
from ltood.settings import recipe_of

if TYPE_CHECKING:
    import wandb

    from ltood.reporting.figures.style import Chart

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
        varied: The options, such as `model.tau`, that tell this run from the others of its method in a study. They
            enter the logged name of its row. `ltood compare` sets this.
    """

    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    project: str | None = None
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    tags: list[str] = field(default_factory=list)
    varied: list[str] = field(default_factory=list)

    def chosen_mode(self) -> str:
        return os.environ.get("WANDB_MODE", "auto").replace("dryrun", "offline") if self.mode == "auto" else self.mode


def has_credentials() -> bool:
    """Say whether W&B could log online, without a prompt and without asking its server."""
    import wandb

    if wandb.run:  # beside a run that the user has open, `login` always says no
        return not (wandb.run.offline or wandb.run.disabled)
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
    def guarded(self) -> Iterator[None]:
        """Turn the logging off, with a note, if the block fails."""
        try:
            yield
        except Exception as error:
            if not self.failed:
                note(f"W&B failed ({without_key(error)}). The run goes on, and its results are kept in {self.folder}.")
            self.failed = True

    @rank_zero_only
    def start(self, config: Mapping[str, object]) -> None:
        """Open the W&B run: online if that is wanted and works, and else offline."""
        with self.guarded():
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
                if not wandb.run:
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
            reinit="create_new" if wandb.run else None,  # a run that the user has open is neither used nor ended
            settings=wandb.Settings(
                console="off", silent=True, finish_timeout=FINISH_SECONDS, finish_timeout_raises=True
            ),
        )
        self.run.define_metric("trainer/global_step")
        self.run.define_metric("*", step_metric="trainer/global_step", step_sync=True)

    def log_hyperparams(self, params: dict[str, Any] | Namespace) -> None:
        if self.is_logging:
            with self.guarded():
                super().log_hyperparams(params)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self.is_logging:
            with self.guarded():
                super().log_metrics(metrics, step)

    @rank_zero_only
    def finish(self, exit_code: int) -> None:
        if self.run is None:
            return
        with self.guarded():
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
    elif not isinstance(logger, SafeWandbLogger):
        _log_to_wandb(logger.experiment, comparison, summary, [])
    elif logger.is_logging:
        _log_to_wandb(logger.experiment, comparison, summary, logger.tracking.varied)


def _identity(comparison: Comparison, varied: Sequence[str]) -> dict[str, str]:
    """Return the keys by which W&B can group runs: `row` joins seeds, and `curve` joins a method's budgets too."""
    [group] = comparison.groups
    results = group.first.results
    settings = {key: value for key, value in (results["settings"] or {}).items() if key in varied}
    row = (results["method"], *naming.details(settings, list(settings)))
    stop = [phrase] if (phrase := stop_phrase(results["progress"])) else []
    hardware = group.first.hardware or "unknown"
    # The digest keeps two ablations apart even where nothing has said how they differ.
    training = curves.beside_budget(group) or results["recipe"]
    digest = recipe_of({"training": training, "stop": stop, "data": comparison.data["id"], "hardware": hardware})
    details = naming.details(settings, [key for key in settings if key not in curves.BUDGET])
    return {
        "method": group.name,
        "row": naming.spell((*row, *stop)),
        "curve": f"{naming.spell((results['method'], *details))} #{digest[:6]}",
        "dataset": comparison.data["name"],
        "data_id": comparison.data["id"],
        "hardware": hardware,
    }


def _log_to_wandb(
    experiment: "wandb.Run", comparison: Comparison, summary: dict[str, object], varied: Sequence[str]
) -> None:
    from ltood.reporting.figures.cost import cost_charts
    from ltood.reporting.figures.models import model_charts

    [group] = comparison.groups
    model = group.first
    experiment.config.update(_identity(comparison, varied), allow_val_change=True)
    experiment.summary.update(summary)
    records = flat.records(comparison)
    tables = {
        "results": _of_records(records, ["detector", "ood_set", *METRICS, "id_images", "ood_images"]),
        "detectors": _of_records([one for one in records if "keep" in one], ["detector", *METRICS]),  # the means
        "classes": _of_records([row._asdict() for row in decisions.class_rows(model)], decisions.ClassRow._fields),
    }
    shown = {"keep": decisions.keep_table(model), "confusions": decisions.confusion_table(model.results)}
    tables |= {key: _of_table(table) for key, table in shown.items() if table}
    # A line plot reads only the history, so the run's point on its method's curve goes there too.
    experiment.log(tables | {key: summary[key] for key in ("cost/device_hours", "best/auroc") if key in summary})
    experiment.log(
        {f"figures/{chart.key}": _of_chart(chart) for chart in cost_charts(comparison) + model_charts(group)}
    )


def log_report(comparisons: Sequence[Comparison], tracking: Tracking, folder: Path) -> None:
    """Send a report's tables and cost charts to W&B as one run. A later call with the same folder updates that run."""
    from ltood.reporting.figures.cost import cost_charts

    logger = SafeWandbLogger(tracking, folder)
    records = [record for comparison in comparisons for record in flat.records(comparison)]
    logger.start({"report": sorted({str(record["run"]) for record in records})})
    with logger.guarded():
        logged: dict[str, object] = {
            "report/table": _of_table(ranking.study_table(comparisons)),
            "report/results": _of_records(records, list(dict.fromkeys(key for one in records for key in one))),
        }
        for place, comparison in enumerate(comparisons, 1):
            tables = {"methods": methods.methods_table(comparison), "differences": methods.difference_table(comparison)}
            own: dict[str, object] = {name: _of_table(table) for name, table in tables.items() if table}
            own |= naming.numbered("curves", map(_of_table, curves.curve_tables(comparison)))
            own |= naming.numbered("cost", map(_of_chart, cost_charts(comparison)))
            logged |= {f"report{place if place > 1 else ''}/{name}": value for name, value in own.items()}
        logger.experiment.log(logged)
    logger.finish(int(logger.failed))
    require(not logger.failed, "The report is written, but W&B did not take it")


def _of_records(records: Sequence[Mapping[str, object]], keys: Sequence[str]) -> "wandb.Table":
    import wandb

    return wandb.Table([*keys], [[record.get(key) for key in keys] for record in records])


def _of_table(table: Table) -> "wandb.Table":
    import wandb

    return wandb.Table([*map(str, table.header)], [[*map(str, row)] for row in table.rows])


def _of_chart(chart: "Chart") -> "wandb.Image":
    import wandb

    from ltood.reporting.figures.style import render

    return wandb.Image(Image.open(io.BytesIO(render(chart, "png"))), caption=chart.title)
