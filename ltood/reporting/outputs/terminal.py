"""Results as a person reads them in a terminal."""

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from ltood.reporting.grouping.comparison import SeedGroup, compare
from ltood.reporting.tables import decisions, notices, ranking, sentences
from ltood.reporting.tables.cells import Cell, Table, show
from ltood.results import OperatingPoint
from ltood.run.folder import RunFolder


def _say(*lines: str, style: str = "") -> None:
    for line in lines:
        Console(emoji=False, highlight=False, soft_wrap=True).print(Text(line, style))


def _text(cell: Cell) -> Text:
    return Text(cell.value + cell.after_value, "bold" if cell.best else "")


def _draw(table: Table) -> None:
    drawn = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for place, title in enumerate(table.header):
        heading = Text(f"{title.value}\n{title.remark}" if title.remark else title.value)
        drawn.add_column(heading, justify="right" if place else "left", no_wrap=True)
    for row in table.rows:
        drawn.add_row(*map(_text, row))
    console = Console(width=10_000)  # a narrow terminal may wrap a line, but must not cut a number short
    console.print()
    console.print(drawn)
    _say(table.caption)


def _say_verdicts(verdicts: list[str]) -> None:
    _say(*(f"\n{verdict}" for verdict in verdicts), style="bold red")


def _say_cautions(cautions: list[str]) -> None:
    _say(*(f"Note: {caution}" for caution in cautions), style="yellow")


def print_table(table: Table) -> None:
    _say_verdicts(table.verdicts)
    _draw(table)
    _say_cautions(table.cautions)


def print_run(group: SeedGroup) -> None:
    """A group of one run, as `train` and `evaluate` end."""
    run = group.first
    default = run.detectors[run.default_detector]
    _say_verdicts(notices.verdicts([group]))
    measured = ranking.detector_table(group)
    threshold = decisions.threshold_table(run.default_detector, default, default.record["threshold"])
    for table in filter(None, [measured, ranking.estimate_table(group), threshold]):
        _draw(table)
    accuracy = run.results["accuracy"]
    shots = ", ".join(f"{classes} {show(accuracy[classes])}" for classes in ("many", "medium", "few"))
    _say(f"\n{group.name} on {run.results['data']['name']}: accuracy {show(accuracy['all'])} ({shots})")
    if not measured:
        _say(sentences.sizes(run))
    if reason := run.results["default_reason"]:
        _say(reason)
    _say(sentences.cost(run), *sentences.record(run.results))
    _say_cautions(notices.cautions([group]))


def print_threshold(folder: RunFolder, label: str, operating_point: OperatingPoint) -> None:
    """What a detector's threshold did to the run's images, as `predict` begins."""
    [group] = compare([folder])[0].groups
    _say_verdicts(notices.verdicts([group]))
    _draw(decisions.threshold_table(label, group.first.detectors[label], operating_point))
    _say_cautions(notices.cautions([group]))
