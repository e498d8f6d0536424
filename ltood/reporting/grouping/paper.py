"""The HPM paper's own figures (Peng, Chen and Gu, arXiv 2605.17799). They are never mixed with ours."""

import csv
from dataclasses import dataclass
from importlib.resources import files

TABLES = ("cifar10_lt", "cifar100_lt", "imagenet100_lt")


@dataclass
class PaperRow:
    name: str
    cells: dict[str, str]  # by detector, "AUROC/FPR95"
    accuracy: float
    les: float

    @property
    def auroc(self) -> float:
        return max(float(cell.split("/")[0]) for cell in self.cells.values())

    @property
    def hours(self) -> float:
        """The paper gives no times. This is what its LES implies, read as percent over hours."""
        return self.auroc / 10**self.les


def paper_rows(table: str) -> list[PaperRow]:
    rows = []
    for row in csv.DictReader(files(__package__).joinpath("paper.csv").read_text().splitlines()):
        if row.pop("table") == table:
            name = row.pop("method") + (" + OE" if row.pop("oe") == "yes" else "")
            accuracy, les = float(row.pop("accuracy")), float(row.pop("les"))
            rows.append(PaperRow(name, {key: cell for key, cell in row.items() if cell}, accuracy, les))
    return rows
