"""The report's tables and figures as files for a paper."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tabulate import tabulate

from ltood import files
from ltood.reporting.figures.cost import cost_charts
from ltood.reporting.figures.models import geometry_charts, model_charts
from ltood.reporting.figures.style import Chart, render
from ltood.reporting.grouping.comparison import Comparison
from ltood.reporting.grouping.naming import numbered
from ltood.reporting.outputs import text
from ltood.reporting.outputs.latex import FIRST_LINE, latex
from ltood.reporting.tables import decisions, methods, ranking
from ltood.reporting.tables.cells import Cell, Table
from ltood.reporting.tables.curves import curve_tables
from ltood.reporting.tables.flat import records
from ltood.runtime.progress import progress

_OLD_START = "\\begin{table}\n\\centering\n\\caption{"  # of the tables that release 0.2.0 exported


def markdown(table: Table) -> str:
    def written(cell: Cell) -> str:
        value = {1: "**%s**", 2: "<u>%s</u>"}.get(cell.place, "%s") % text.for_markdown(cell.value)
        return f"{value} {text.for_markdown(str(cell).removeprefix(cell.value))}".rstrip()

    lines = [[written(cell) for cell in row] for row in [table.header, *table.rows]]
    body = tabulate(lines, "firstrow", "github", disable_numparse=True)
    verdicts = [f"**{text.for_markdown(verdict)}**" for verdict in table.verdicts]
    cautions = [f"Note: {text.for_markdown(caution)}" for caution in table.cautions]
    return "\n\n".join([*verdicts, body, text.for_markdown(table.explanation), *cautions]) + "\n"


def csv_text(lines: Sequence[dict[str, object]]) -> str:
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(dict.fromkeys(key for line in lines for key in line)))
    writer.writeheader()
    for line in lines:
        writer.writerow({key: files.for_csv(value) if isinstance(value, str) else value for key, value in line.items()})
    return buffer.getvalue()


def _slug(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", name).strip("_")[:60]


def _contents(comparison: Comparison) -> Iterator[tuple[str, Table | Chart | None]]:
    """Yield the tables and charts of one collection of images, each with its file's name."""
    groups = comparison.groups
    yield "table", ranking.study_table([comparison])
    yield "methods", methods.methods_table(comparison)
    yield "differences", methods.difference_table(comparison)
    yield "covariances", ranking.spectrum_table(comparison)
    yield from numbered("curves", [ranking.explained(one, groups) for one in curve_tables(comparison)]).items()
    yield from numbered("cost", cost_charts(comparison)).items()
    yield from ((chart.key, chart) for chart in geometry_charts(groups))
    for place, group in enumerate(progress(groups, "Exporting"), 1):
        own = f"{place:02}-{_slug(group.name)}"
        yield f"{own}/detectors", ranking.detector_table(group)
        yield f"{own}/sets", methods.sets_table(group, comparison.shown)
        yield f"{own}/estimates", ranking.estimate_table(group)
        yield f"{own}/keep", ranking.explained(decisions.keep_table(group.first), [group])
        yield f"{own}/classes", ranking.explained(decisions.class_table(group.first), [group])
        yield from ((f"{own}/{chart.key}", chart) for chart in model_charts(group))


def exported_files(comparisons: Sequence[Comparison], kind: str) -> dict[str, str | bytes]:
    """Return the content of each file of an export, by its path. `kind` is the figures' format.

    With several collections of images, each gets a sub-folder, and the tables at the top hold them all.
    """
    found: dict[str, str | bytes] = {"table.csv": csv_text([line for one in comparisons for line in records(one)])}
    tables = defaultdict(list)
    if len(comparisons) > 1:
        tables["table"].append((ranking.study_table(comparisons), "table"))
    for one in comparisons:
        folder = f"{_slug(one.data['name'])}-{_slug(one.data['id'])}/" if len(comparisons) > 1 else ""
        found[f"{folder}table.csv"] = csv_text(records(one))
        for name, content in _contents(one):
            if isinstance(content, Table):
                shared = [name] if name in ("methods", "differences") else []
                for path in {folder + name, *shared}:
                    tables[path].append((content, re.sub(r"[^A-Za-z0-9]+", "-", folder + name)))
            elif content:
                found[f"{folder}{name}.{kind}"] = render(content, kind)
    for path, labelled in tables.items():
        found[f"{path}.tex"] = "\n".join(latex(table, label) for table, label in labelled)
        found[f"{path}.md"] = "\n".join(markdown(table) for table, _ in labelled)
    return found


def require_own(paths: Iterable[Path]) -> None:
    """Refuse to replace a table that no export wrote, such as a paper's own `methods.tex` or a table of labels."""
    for path in paths:
        if path.suffix in (".csv", ".tex", ".md"):
            files.require_replaceable(path, "a table that ltood exported", _is_exported)


def _is_exported(path: Path) -> bool:
    """Tell an exported table by its first bytes, and a Markdown one by the LaTeX file that was written with it."""
    marked = path.with_suffix(".tex") if path.suffix == ".md" else path
    if not marked.is_file():
        return False
    with marked.open(errors="replace") as file:
        start = file.read(100)
    is_old = start.startswith(_OLD_START) and path.stem not in ("methods", "differences", "covariances", "sets")
    return is_old or start.startswith((FIRST_LINE, "data,model,run,"))
