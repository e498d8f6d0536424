"""Results as a person reads them in a terminal."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from ltood.reporting import tables
from ltood.reporting.runs import Model, Run
from ltood.reporting.tables import Table, show


def _print(*parts: Any) -> None:
    Console(markup=False, emoji=False, highlight=False, soft_wrap=True).print(*parts)


def print_table(table: Table) -> None:
    drawn = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for i, name in enumerate(table.header):
        drawn.add_column(Text(name), justify="right" if i else "left", no_wrap=True)
    for row in table.rows:
        drawn.add_row(*(Text(c.value + (f" / {c.second}" if c.second else ""), "bold" * c.best) for c in row))
    console = Console(width=1000)  # a narrow terminal may wrap a line, but must not cut a number short
    console.print()
    console.print(drawn)
    _print(table.caption)


def print_run(run: Run) -> None:
    results = run.results
    print_table(tables.detector_table(Model("", [run])))
    default = results["default_detector"]
    print_table(tables.threshold_table({default: results["detectors"][default]["threshold"]}, results["calibration"]))
    accuracy = results["accuracy"]
    groups = ", ".join(f"{group} {show(accuracy[group])}" for group in ("many", "medium", "few"))
    _print(f"\n{results['method']} on {results['data']['name']}: accuracy {show(accuracy['all'])} ({groups})")
    _print(cost_sentence(run))
    for label, record in results["detectors"].items():
        if tuning := record["tuning"]:
            _print(f"Tuned {label} on val and ood_val: {tuning['chosen'] or 'the defaults'}")
    for label, reason in results["skipped"].items():
        _print(f"Skipped {label}: {reason}.")
    for warning in results["warnings"]:
        _print(Text(f"Warning: {warning}", "yellow"))


def cost_sentence(run: Run) -> str:
    cost, best, les = run.results["cost"], run.results["best"], run.results["les"]
    if not run.hardware:
        return "The training cost is not known, so there is no LES; --train_seconds supplies one."
    sentence = f"Trained for {cost['train_seconds']:.1f} s on {run.hardware}"
    if cost.get("excludes"):
        return f"{sentence}, from {cost['excludes']}, whose cost is not known: no LES."
    return f"{sentence}: " + (
        f"LES {les:.2f}, with {best['detector']}." if best else "no LES without one of the paper's six scores."
    )
