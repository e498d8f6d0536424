"""A finished run, as the workflows return it."""

from pathlib import Path

from ltood.api.hints import StrPath
from ltood.reporting.grouping.comparison import compare
from ltood.reporting.outputs.html import render_page
from ltood.reporting.outputs.terminal import as_text
from ltood.reporting.tables import decisions, flat, ranking
from ltood.reporting.tables.cells import Table
from ltood.results import Results
from ltood.run.folder import RunFolder


class Run:
    """A finished run's folder. It is a path too, so every function that takes a run's folder takes a `Run`.

    `print(run)`, and a notebook's display of it, show its detectors by OOD sets.

    Args:
        path: The folder that `train` or `evaluate` wrote.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path).expanduser().absolute()
        RunFolder(self.path).results  # noqa: B018  (it refuses a folder that holds no finished run)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def __str__(self) -> str:
        table = self._table()
        notes = [f"Note: {caution}" for caution in table.cautions]
        return "\n".join([*table.verdicts, table.caption, as_text(table), *notes])

    def _repr_html_(self) -> str:
        return render_page("table.html", alone=self._table())

    def _table(self) -> Table:
        [group] = compare([RunFolder(self.path)])[0].groups
        table = ranking.detector_table(group) or ranking.estimate_table(group)
        return table or ranking.explained(decisions.keep_table(group.first), [group])

    @property
    def results(self) -> Results:
        """The content of `results.json`, as it is now."""
        return RunFolder(self.path).results

    def rows(self) -> list[dict[str, object]]:
        """Return the run's figures as the rows of `table.csv`."""
        return flat.records(compare([RunFolder(self.path)])[0])
