"""The HPM paper's own figures (Peng, Chen and Gu, arXiv 2605.17799). They are never mixed with ours."""

import csv
from importlib.resources import files
from typing import NamedTuple

PAPER_SIX = ("energy", "msp", "mahalanobis", "rp_md", "hc_md", "hpm")


class PaperRow(NamedTuple):
    name: str
    cells: dict[str, tuple[float, ...]]  # by detector, its AUROC and FPR95
    accuracy: float
    les: float

    @property
    def auroc(self) -> float:
        return max(auroc for auroc, _ in self.cells.values())

    def detector_for(self, score: str | None) -> str:
        """Return `score` if the paper gives it, and else the paper's own."""
        return score if score in self.cells else "hpm"

    @property
    def hours(self) -> float:
        """The cost that its LES implies, read as percent over hours. The paper gives no times."""
        return self.auroc / 10**self.les


def paper_rows(table: str) -> list[PaperRow]:
    rows = []
    for row in csv.DictReader(files(__package__).joinpath("paper.csv").read_text().splitlines()):
        if row["table"] == table:
            name = row["method"] + (" + OE" if row["oe"] == "yes" else "")
            cells = {key: tuple(map(float, row[key].split("/"))) for key in PAPER_SIX if row[key]}
            rows.append(PaperRow(name, cells, float(row["accuracy"]), float(row["les"])))
    return rows
