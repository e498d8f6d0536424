"""What happens to a run's results: the report, results.json, the terminal, then the loggers."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger, WandbLogger

from ltood.evaluation import storage
from ltood.reporting import tracking
from ltood.reporting.html import write_report
from ltood.reporting.runs import Run, compare
from ltood.reporting.terminal import print_run


def publish(folder: Path, results: dict[str, Any], loggers: Iterable[Logger], step: int) -> None:
    run = Run(folder, results)
    try:
        write_report(compare([run]), folder / "report.html")
    finally:  # results.json marks the run as finished, so it comes last; but no drawing fault may lose it
        storage.write_json(folder / storage.RESULTS, results)
    print_run(run)
    print(f"Report: {folder / 'report.html'}", flush=True)
    for logger in loggers:
        if isinstance(logger, WandbLogger):
            tracking.log_run(logger, run)
        else:
            logger.log_metrics({k: v for k, v in tracking.summary(results).items() if not isinstance(v, str)}, step)
            logger.save()
