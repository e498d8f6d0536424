"""The report's tables and figures as files for a paper."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tabulate import tabulate

from ltood import files
from ltood.reporting.figures.cost import cost_charts
from ltood.reporting.figures.one_run import run_charts
from ltood.reporting.figures.style import Chart, render
from ltood.reporting.grouping.comparison import Comparison
from ltood.reporting.grouping.paper import PaperRow
from ltood.reporting.outputs import text
from ltood.reporting.tables import decisions, ranking
from ltood.reporting.tables.cells import Cell, Table
from ltood.reporting.tables.curves import curve_tables
from ltood.reporting.tables.flat import records
from ltood.runtime.progress import progress


def _body(table: Table, escape: Callable[[str], str], bold: str, layout: str) -> str:
    def written(cell: Cell) -> str:
        value = bold % escape(cell.value) if cell.best else escape(cell.value)
        return f"{value} {escape(str(cell).removeprefix(cell.value))}".rstrip()

    lines = [[written(cell) for cell in row] for row in [table.header, *table.rows]]
    return tabulate(lines, "firstrow", layout, disable_numparse=True)


def markdown(table: Table) -> str:
    verdicts = [f"**{text.for_markdown(verdict)}**" for verdict in table.verdicts]
    cautions = [f"Note: {text.for_markdown(caution)}" for caution in table.cautions]
    body = _body(table, text.for_markdown, "**%s**", "github")
    return "\n\n".join([*verdicts, body, text.for_markdown(table.explanation), *cautions]) + "\n"


def latex(table: Table) -> str:
    caption = text.for_latex(" ".join([*table.verdicts, table.explanation, *table.cautions]))
    body = _body(table, text.for_latex, r"\textbf{%s}", "latex_raw")
    return f"\\begin{{table}}\n\\centering\n\\caption{{{caption}}}\n{body}\n\\end{{table}}\n"


def csv_text(lines: Sequence[dict[str, object]]) -> str:
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(dict.fromkeys(key for line in lines for key in line)))
    writer.writeheader()
    for line in lines:
        writer.writerow({key: text.for_csv(value) if isinstance(value, str) else value for key, value in line.items()})
    return buffer.getvalue()


def _slug(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", name).strip("_")[:60]


def _contents(comparison: Comparison, paper: Sequence[PaperRow]) -> Iterator[tuple[str, Table | Chart]]:
    """Yield the tables and charts of one collection of images, each with its file's name."""
    for place, table in enumerate(curve_tables(comparison), 1):
        yield f"curves{place if place > 1 else ''}", ranking.with_notices(table, comparison.groups)
    for place, chart in enumerate(cost_charts(comparison, paper), 1):
        yield f"cost{place if place > 1 else ''}", chart
    for place, group in enumerate(progress(comparison.groups, "Exporting"), 1):
        own = f"{place:02}-{_slug(group.name)}"
        tables = {
            "detectors": ranking.detector_table(group),
            "estimates": ranking.estimate_table(group),
            "keep": decisions.keep_table(group.first),
            "classes": decisions.class_table(group.first),
        }
        yield from ((f"{own}/{name}", ranking.with_notices(table, [group])) for name, table in tables.items() if table)
        yield from ((f"{own}/{chart.key}", chart) for chart in run_charts(group.first))


def export(comparisons: list[Comparison], folder: Path, kind: str, paper: Sequence[PaperRow] = ()) -> None:
    """Write the tables, and the figures in the format `kind`.

    With several collections of images, each gets a sub-folder, and the tables at the top hold them all.
    """
    contents: list[tuple[str, Table | Chart]] = [("table", ranking.study_table(comparisons))]
    files.write(folder / "table.csv", csv_text([line for one in comparisons for line in records(one)]))
    if len(comparisons) == 1:
        contents += _contents(comparisons[0], paper)
    for one in comparisons if len(comparisons) > 1 else []:
        export([one], folder / f"{_slug(one.data['name'])}-{_slug(one.data['id'])}", kind, paper)
    for name, content in contents:
        if isinstance(content, Table):
            files.write(folder / f"{name}.md", markdown(content))
            files.write(folder / f"{name}.tex", latex(content))
        else:
            files.write(folder / f"{name}.{kind}", render(content, kind))
