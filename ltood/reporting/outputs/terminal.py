"""Results as plain text, for a terminal or a notebook. No table is wider than 100 columns."""

import sys
import textwrap
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from tabulate import tabulate

from ltood.metrics.budget import CONFIDENCE
from ltood.reporting.grouping.comparison import Comparison, SeedGroup
from ltood.reporting.grouping.presentation import Presentation
from ltood.reporting.tables import decisions, methods, plain, ranking, sentences
from ltood.reporting.tables.cells import Cell, Column, Table
from ltood.reporting.tables.changes import Changes
from ltood.reporting.tables.curves import curve_tables
from ltood.results import OperatingPoint
from ltood.run.folder import RunFolder

WIDTH = 100
NAME_WIDTHS = (60, 40, 30, 24, 18)  # a row's name is wrapped at the first of these at which its table fits


def _block(columns: list[Column], name_width: int = NAME_WIDTHS[-1], bold: bool = False) -> str:
    def lines(cell: Cell) -> str:
        figures = textwrap.fill(" / ".join(filter(None, [cell.value, cell.second])), 28)
        figures = f"\033[1m{figures}\033[0m" if bold and cell.best else figures
        return f"{figures}\n{textwrap.fill(cell.remark, 15)}".rstrip()

    names = [textwrap.fill(str(name), name_width) for name in columns[0].cells]
    rows = zip(names, *(map(lines, one.cells) for one in columns[1:]), strict=True)
    titles = [lines(one.full_title) for one in columns]
    aligned = ["left"] + ["right"] * (len(columns) - 1)
    # As an ordinary row the titles get no padding of their own.
    text = tabulate([titles, *rows], tablefmt="plain", disable_numparse=True, colalign=aligned).splitlines()
    height = max(title.count("\n") for title in titles) + 1
    return "\n".join([*text[:height], "-" * _width("\n".join(text[:height])), *text[height:]])


def _width(text: str) -> int:
    return max(map(len, text.splitlines()))


def as_text(table: Table, bold: bool = False) -> str:
    """Lay a table out, in several blocks of columns if it is too wide for one."""
    blocks = []
    for block in table.split(lambda columns: _width(_block(columns)), WIDTH):
        name_width = next((most for most in NAME_WIDTHS if _width(_block(block, most)) <= WIDTH), NAME_WIDTHS[-1])
        blocks.append(_block(block, name_width, bold))
    return "\n\n".join(blocks)


def _print(groups: Sequence[SeedGroup], tables: Iterable[Table | None], lines: Iterable[str], verbose: bool) -> None:
    """Print the verdicts, the tables, some more lines and the cautions, each sentence once."""
    collect = sentences.once if verbose else sentences.in_brief
    for verdict in collect(groups, sentences.verdicts):
        print(f"\n{verdict}")
    for table in filter(None, tables):
        print(f"\n{table.caption}\n{as_text(table, bold=sys.stdout.isatty())}")
        if verbose:
            print(" ".join(table.notes))
    notes = [*collect(groups, sentences.cautions), *sentences.merges(groups)]
    print("", *lines, *(f"Note: {note}" for note in notes), sep="\n")


def _narrowed(table: Table, *dispensable: Collection[str]) -> Table:
    """Drop the columns with these titles, one collection after the other, until the table fits in one block."""
    for titles in dispensable:
        if _width(_block(table.columns)) > WIDTH:
            table.columns = [one for one in table.columns if one.title.value not in titles]
    return table


def print_run(group: SeedGroup, verbose: bool = False) -> None:
    """Print one table and the headline figures, as `train` and `evaluate` end, or with `verbose` all of the tables."""
    model = group.first
    measured, estimated = ranking.detector_table(group), ranking.estimate_table(group)
    lines = [f"{title}: {figure}" for title, figure in sentences.headlines(group)]
    if not verbose:
        shots = [f"{name}-shot" for name in model.default.scores.groups]
        members = Counter(model.results["data"]["ood_groups"].values())
        repeats = [f"{name} (mean)" for name, sets in members.items() if sets == 1]
        dispensable = (["FPR95-ID", "OSCR", "AURC", *repeats], model.default.record["sets"], shots)
        tables = [_narrowed(measured, *dispensable) if measured else estimated]
    else:
        tables = [measured, estimated, *decisions.threshold_tables(model)]
        lines += filter(None, [model.results["default_reason"], sentences.cost(group)])
        lines += sentences.once([group], sentences.choices)
    _print([group], tables, lines + sentences.once([group], sentences.skipped), verbose)
    if plain.is_for_use(model.results):
        print(f"Next: {plain.next_step(model)}")


def print_changes(changes: Changes) -> None:
    print(f"\n{changes.title}", *changes.sentences, sep="\n")
    if changes.table:
        print(f"\n{changes.table.caption}\n{as_text(changes.table)}\n")


def print_comparisons(comparisons: Sequence[Comparison], verbose: bool = False) -> None:
    """Print one line for each model, or with `verbose` every detector and the cost curves."""
    groups = [group for comparison in comparisons for group in comparison.groups]
    differences = [methods.difference_table(comparison) for comparison in comparisons]
    if len(groups) == 1:
        print_run(groups[0], verbose)
    elif verbose:
        curves = [table for comparison in comparisons for table in curve_tables(comparison)]
        _print(groups, [ranking.study_table(comparisons), *curves, *differences], [], verbose)
    else:
        _print(groups, [*map(_overview, comparisons), *differences], sentences.timing(groups), verbose)


def _overview(comparison: Comparison) -> Table:
    brief = Presentation(comparison.shown.score, ("score", "mean", "accuracy", "cost"), ("auroc", "fpr95"))
    table = methods.methods_table(replace(comparison, shown=replace(brief, names=comparison.shown.names)))
    return _narrowed(table, ["Many", "Medium", "Few"], ["Outliers"], ["Hardware"], ["Seconds"])


def print_threshold(folder: RunFolder, label: str, operating_point: OperatingPoint) -> None:
    """Say in a few lines what a detector's threshold did to the run's images, as `predict` begins."""
    results, rejected = folder.results, operating_point["id_rejected"]
    aim = f"aims to keep {operating_point['keep']:g}% of known images"
    if budget := operating_point.get("max_error"):
        aim += (
            f". With {CONFIDENCE}% confidence at most {budget:g}% of those are wrong, on images like the held-out ones"
        )
    lines = [*sentences.verdicts(results), f"{label} decides, and {aim}."]
    if rejected["all"] is not None:
        rated = sentences.rated_images(results, int(folder.scores[label].rated.sum()))
        lines.append(f"In the run it rejected {rejected['all']:.1f}% ({rated}): {sentences.by_shots(rejected)}.")
    if (error := operating_point.get("error")) is not None:
        lines.append(f"Of the accepted ones, {error:.1f}% had the wrong class.")
        if budget and error > budget:
            lines.append(
                "That is over the budget, so they may be unlike the held-out images. Give some like them as data.val."
            )
    if (caught := operating_point["ood_recall"]["mean"]) is not None:
        lines.append(f"It caught {caught:.1f}% of the unknown images.")
    elif (caught := operating_point.get("estimated_recall")) is not None:
        lines.append(f"It is estimated to catch {caught:.0f}% of unknown images.")
    lines.append(f"Most often rejected: {sentences.worst_classes(results['data'], operating_point, most=3)}.")
    print(*lines, *(f"Note: {warning}" for warning in results["warnings"]), sep="\n")
