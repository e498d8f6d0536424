"""What the user chose to see: each row's detector, the columns, the order and the names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ltood.reporting.grouping.paper import PaperRow

OWN, DEFAULT = "own", "default"


@dataclass(frozen=True)
class Presentation:
    """The options of `ltood report` that shape its tables and charts. See `ltood.api.report.report`."""

    score: str | None = None
    columns: Sequence[str] = ()
    metrics: Sequence[str] = ("auroc", "aupr", "fpr95")
    order: Sequence[str] = ()
    names: Mapping[str, str] = field(default_factory=dict)
    digits: int = 2
    deviations: bool = False
    baseline: str | None = None
    paper: Sequence[PaperRow] = ()

    def display(self, name: str) -> str:
        """Return the name to print. A new name for a method or a detector keeps the details that follow it.

        >>> Presentation(names={"pc_erm": "PC-ERM"}).display("pc_erm (tau 0.5)")
        'PC-ERM (tau 0.5)'
        """
        plain, bracket, details = name.partition(" (")
        return self.names.get(name) or self.names.get(plain, plain) + bracket + details

    @property
    def auroc_phrase(self) -> str:
        """Whose AUROC the cost charts and curves show."""
        phrases = {None: "the best of the paper's six scores", OWN: "each method's own score"}
        return (phrases | {DEFAULT: "each run's default detector"}).get(self.score) or self.display(str(self.score))
