"""`ltood.report`: compare finished runs in one HTML file, and export its tables and figures."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from ltood.api.hints import StrPath, as_paths
from ltood.errors import require


def report(
    runs: StrPath | Sequence[StrPath],
    *,
    output: StrPath = "report.html",
    paper: Literal["cifar10_lt", "cifar100_lt", "imagenet100_lt"] | None = None,
    export: StrPath | None = None,
    figures: Literal["pdf", "svg", "png"] = "pdf",
    verbose: bool = False,
) -> Path:
    """Compare finished runs in one HTML report.

    It reads only the runs' folders, so it needs neither the images nor the models.

    Args:
        runs: Run folders, or folders of them.
        output: The HTML file to write.
        paper: Add this table of the HPM paper as a labelled layer.
        export: Also write Markdown, CSV, LaTeX and the figures into this folder.
        figures: The exported figures' format.
        verbose: Print every table with its explanation.

    Returns:
        The report's path.
    """
    from ltood.reporting.grouping.comparison import compare
    from ltood.reporting.grouping.paper import paper_rows
    from ltood.reporting.grouping.runs import find_folders
    from ltood.reporting.outputs import export as exporting
    from ltood.reporting.outputs.html import write_report
    from ltood.reporting.outputs.terminal import print_comparisons

    path = Path(output).expanduser()
    require(path.suffix.lower() in (".html", ".htm"), "--output must be an .html file; --export DIR writes the tables")
    comparisons = compare(find_folders([Path(run) for run in as_paths(runs)]))
    rows = paper_rows(paper) if paper else []
    write_report(comparisons, path, rows)
    if export:
        exporting.export(comparisons, Path(export).expanduser(), figures, rows)
    print_comparisons(comparisons, verbose)
    print(f"Report: {path}")
    return path
