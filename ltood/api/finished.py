"""A finished run, as the workflows return it."""

from pathlib import Path

from ltood.api.hints import StrPath
from ltood.reporting.grouping.comparison import compare
from ltood.reporting.tables import flat
from ltood.results import Results
from ltood.run.folder import RunFolder


class Run:
    """A finished run's folder. It is a path too, so every function that takes a run's folder takes a `Run`.

    Args:
        path: The folder that `train` or `evaluate` wrote.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path).expanduser().absolute()
        RunFolder(self.path).results  # noqa: B018  (it refuses a folder that holds no finished run)

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def results(self) -> Results:
        """The content of `results.json`, as it is now."""
        return RunFolder(self.path).results

    def rows(self) -> list[dict[str, object]]:
        """Return the run's figures as the rows of `table.csv`."""
        return flat.records(compare([RunFolder(self.path)])[0])
