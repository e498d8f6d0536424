"""The report: one HTML file that needs no network."""

import base64
from pathlib import Path

import jinja2

from ltood import files
from ltood.reporting.grouping.comparison import Comparison
from ltood.reporting.tables import curves, decisions, methods, plain, ranking, sentences
from ltood.reporting.tables.changes import Changes
from ltood.runtime.progress import progress


def render_page(template_name: str, **values: object) -> str:
    """Fill in one of this package's templates. Every value is escaped, so users' names stay text."""
    loader = jinja2.PackageLoader("ltood.reporting.outputs")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return environment.get_template(template_name).render(**values)


def write_report(comparisons: list[Comparison], path: Path, changes: Changes | None = None) -> None:
    """Write the report. Its template says which tables and charts it has, and in which order."""
    from ltood.reporting.figures import cost, models, style  # matplotlib is slow to import

    page = render_page(
        "report.html",
        comparisons=comparisons,
        changes=changes,
        plain=plain,
        methods=methods,
        ranking=ranking,
        decisions=decisions,
        sentences=sentences,
        curve_tables=curves.curve_tables,
        cost_charts=cost.cost_charts,
        model_charts=models.model_charts,
        svg=lambda chart: base64.b64encode(style.render(chart, "svg")).decode(),
        progress=progress,
    )
    files.write(path, page)
