"""The report's tables and figures as files for a paper."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tabulate import tabulate

from ltood import files
from ltood.reporting.figures.cost import cost_charts
from ltood.reporting.figures.one_run import run_charts
from ltood.reporting.figures.style import render
from ltood.reporting.grouping.comparison import Comparison, SeedGroup
from ltood.reporting.grouping.paper import PaperRow
from ltood.reporting.outputs import text
from ltood.reporting.tables import decisions, notices, ranking
from ltood.reporting.tables.cells import Cell, Table
from ltood.reporting.tables.curves import curve_tables
from ltood.reporting.tables.flat import records
from ltood.runtime.progress import progress


def _body(table: Table, escape: Callable[[str], str], bold: str, layout: str) -> str:
    def written(cell: Cell) -> str:
        value = bold % escape(cell.value) if cell.best else escape(cell.value)
        return f"{value} {escape(cell.after_value)}".rstrip()

    lines = [[written(cell) for cell in row] for row in [table.header, *table.rows]]
    return tabulate(lines, "firstrow", layout, disable_numparse=True)


def markdown(table: Table) -> str:
    verdicts = [f"**{text.for_markdown(verdict)}**" for verdict in table.verdicts]
    cautions = [f"Note: {text.for_markdown(caution)}" for caution in table.cautions]
    body = _body(table, text.for_markdown, "**%s**", "github")
    return "\n\n".join([*verdicts, body, text.for_markdown(table.caption), *cautions]) + "\n"


def latex(table: Table) -> str:
    caption = text.for_latex(" ".join([*table.verdicts, table.caption, *table.cautions]))
    body = _body(table, text.for_latex, r"\textbf{%s}", "latex_raw")
    return f"\\begin{{table}}\n\\centering\n\\caption{{{caption}}}\n{body}\n\\end{{table}}\n"


def csv_text(lines: Sequence[dict[str, Any]]) -> str:
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(dict.fromkeys(key for line in lines for key in line)))
    writer.writeheader()
    for line in lines:
        writer.writerow({key: text.for_csv(value) if isinstance(value, str) else value for key, value in line.items()})
    return buffer.getvalue()


def _slug(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", name).strip("_")[:60]


def _write_table(folder: Path, name: str, table: Table) -> None:
    files.write(folder / f"{name}.md", markdown(table))
    files.write(folder / f"{name}.tex", latex(table))


def _on_its_own(table: Table, groups: Sequence[SeedGroup], subject: str = "") -> Table:
    """In a file of its own, a table has to say what the rest of the report says about it."""
    caption = f"{subject} {table.caption}".strip()
    return replace(table, caption=caption, verdicts=notices.verdicts(groups), cautions=notices.cautions(groups))


def _tables_of(group: SeedGroup) -> Iterator[tuple[str, Table]]:
    if detectors := ranking.detector_table(group):
        yield "detectors", detectors
    one_run = f"{group.name}, run {group.first.name}."
    for name, subject, table in [
        ("estimates", f"{group.name}.", ranking.estimate_table(group)),
        ("keep", one_run, decisions.keep_table(group.first)),
        ("classes", one_run, decisions.class_table(group.first)),
    ]:
        if table:
            yield name, _on_its_own(table, [group], subject)


def export(comparisons: list[Comparison], folder: Path, kind: str, paper: Sequence[PaperRow] = ()) -> None:
    """With several data sets, each gets a sub-folder, and the table at the top holds them all.

    `kind` is the figures' file format.
    """
    if study := ranking.study_table(comparisons):
        _write_table(folder, "table", study)
        files.write(folder / "table.csv", csv_text([line for one in comparisons for line in records(one)]))
    for comparison in comparisons:
        data = comparison.data
        here = folder if len(comparisons) == 1 else folder / f"{_slug(data['name'])}-{_slug(data['id'])}"
        _write_table(here, "table", ranking.main_table(comparison))
        files.write(here / "table.csv", csv_text(records(comparison)))
        for place, table in enumerate(curve_tables(comparison), 1):
            _write_table(here, f"curves{place if place > 1 else ''}", _on_its_own(table, comparison.groups))
        for place, chart in enumerate(cost_charts(comparison, paper), 1):
            files.write(here / f"cost{place if place > 1 else ''}.{kind}", render(chart, kind))
        for place, group in enumerate(progress(comparison.groups, "Exporting"), 1):
            own = here / f"{place:02}-{_slug(group.name)}"
            for name, table in _tables_of(group):
                _write_table(own, name, table)
            for chart in run_charts(group.first):
                files.write(own / f"{chart.key}.{kind}", render(chart, kind))
