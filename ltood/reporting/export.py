"""The report's tables and figures as files for a paper."""

import re
from collections.abc import Sequence
from pathlib import Path

from ltood import files
from ltood.progress import progress
from ltood.reporting import tables
from ltood.reporting.figures import run_charts
from ltood.reporting.html import cost_charts
from ltood.reporting.paper import PaperRow
from ltood.reporting.runs import Comparison
from ltood.reporting.style import render


def _slug(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", name).strip("_")[:60]


def export(comparisons: list[Comparison], folder: Path, kind: str, paper: Sequence[PaperRow] = ()) -> None:
    """With several data sets, each gets a sub-folder."""
    for comparison in comparisons:
        data = comparison.data
        here = folder if len(comparisons) == 1 else folder / f"{_slug(data['name'])}-{data['id']}"
        table = tables.main_table(comparison)
        files.write(here / "table.md", tables.markdown(table))
        files.write(here / "table.tex", tables.latex(table))
        files.write(here / "table.csv", tables.tidy_csv(comparison))
        for i, chart in enumerate(cost_charts(comparison, paper)):
            files.write(here / f"cost{i + 1 if i else ''}.{kind}", render(chart, kind))
        for i, model in enumerate(progress(comparison.models, "Exporting"), 1):
            own, table = here / f"{i:02}-{_slug(model.label)}", tables.detector_table(model)
            files.write(own / "detectors.md", tables.markdown(table))
            files.write(own / "detectors.tex", tables.latex(table))
            for chart in run_charts(model.runs[0]):
                files.write(own / f"{chart.key}.{kind}", render(chart, kind))
