"""Showing a finished run: its report, the terminal, then the loggers. The results are on disk by then."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ltood.reporting.grouping.comparison import compare
from ltood.reporting.outputs.html import write_report
from ltood.reporting.outputs.terminal import print_comparisons
from ltood.reporting.outputs.text import without_key
from ltood.run.folder import RunFolder
from ltood.runtime.progress import note

if TYPE_CHECKING:
    from lightning.pytorch.loggers import Logger


@contextmanager
def _noting_faults(step: str, folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = " ".join(without_key(error).split())[:300] or type(error).__name__
        note(f"{step} failed ({cause}). The results are kept in {folder}.")


def write_run_report(folder: RunFolder) -> bool:
    """Write the run's own `report.html`, and say whether that worked. A fault gives a note and no error."""
    with _noting_faults("Drawing the report", folder):
        write_report(compare([folder]), folder.report_file)
        return True
    return False


def publish(folder: RunFolder, loggers: Iterable["Logger"], step: int, verbose: bool = False) -> None:
    """Write the report, print the run and log it. A fault in one of these gives a note, and the others go on."""
    is_drawn = write_run_report(folder)
    with _noting_faults("Printing the results", folder):
        print_comparisons(compare([folder]), verbose)
        if is_drawn:
            print(f"Report: {folder.report_file}", flush=True)
    for logger in loggers:
        from ltood.reporting.outputs.tracking import log_run  # it imports Lightning, which a report does not need

        with _noting_faults(f"Logging to {type(logger).__name__}", folder):
            log_run(logger, compare([folder])[0], step)
