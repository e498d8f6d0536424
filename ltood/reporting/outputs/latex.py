"""Tables as LaTeX floats that fit a text block of 5.5 by 9 inches. They need only the package booktabs.

The type has a fixed size, whatever the document's is. A table that is too wide becomes blocks of columns, one under
the other, and one that is too long goes on in further floats.
"""

import re
import textwrap
from collections.abc import Iterator
from itertools import groupby

from ltood.reporting.outputs.text import for_latex
from ltood.reporting.tables.cells import MISSING, Cell, Column, Table

FIRST_LINE = r"% Written by ltood report. It needs \usepackage{booktabs}."
ROOM = 397  # 5.5 inches, in points
GAP = 6  # between columns, in points
LINES = 56  # in one float
LETTERS = 26  # in one line of a cell

# Upper bounds of the widths of 8 pt Computer Modern, in points. Times and Helvetica are narrower.
_WIDTHS = dict.fromkeys(" .,:;'!il-", 2.9) | dict.fromkeys("()fjrstI", 3.4) | dict.fromkeys("0123456789/–aceoz_", 4.3)
_WIDTHS |= dict.fromkeys("bdghknpquvxy", 4.8) | dict.fromkeys("EFJLPSZ", 5.8)
_WIDTHS |= dict.fromkeys("ABCHNRTUVXYw", 6.4) | dict.fromkeys("DGKOQ±", 6.7) | {"m": 7.1}
_WIDEST = 9
_DEVIATION = re.compile(r" ± ([\d.]+)")


def _lines(cell: Cell) -> list[str]:
    """Break a cell's text into lines. A pair of figures with deviations takes two."""
    figures = [cell.value, cell.second] if "±" in cell.second else ["/".join(filter(None, [cell.value, cell.second]))]
    remark = textwrap.wrap(f"({cell.remark})", 16) if cell.remark else []
    return [line for text in figures for line in textwrap.wrap(text, LETTERS)] + remark or [""]


def _text_width(text: str) -> float:
    small = "".join(f"±{deviation}" for deviation in _DEVIATION.findall(text))
    full, reduced = (sum(_WIDTHS.get(letter, _WIDEST) for letter in part) for part in (_DEVIATION.sub("", text), small))
    return full + 0.85 * reduced


def _width(columns: list[Column]) -> float:
    total = 0.0
    for heading, run in groupby(columns, lambda one: one.heading):
        widths = [
            GAP + max(_text_width(line) + 4 * cell.best for cell in [one.title, *one.cells] for line in _lines(cell))
            for one in run
        ]
        total += max(sum(widths), GAP + _text_width(heading[:LETTERS]))
    return total


def _stack(lines: list[str], side: str, anchor: str) -> str:
    joined = r"\\".join(lines)
    return rf"\begin{{tabular}}[{anchor}]{{@{{}}{side}@{{}}}}{joined}\end{{tabular}}" if len(lines) > 1 else joined


def _cell(cell: Cell, side: str, anchor: str = "t") -> str:
    first, *others = _lines(cell)
    figure, rest = re.findall(r"([\d.-]*)(.*)", first)[0] if cell.place else ("", first)
    lines = [_escaped(line) for line in [rest, *others]]
    if cell.place:
        lines[0] = (r"\textbf{%s}" if cell.best else r"\underline{%s}") % figure + lines[0]
    return _stack(lines, side, anchor)


def _escaped(line: str) -> str:
    small = re.sub(r" ?\$\\pm\$ ([\d.]+)", r"{\\fontsize{6}{6}\\selectfont$\\pm$\1}", for_latex(line))
    return re.sub(r"(^| )-(?=\d)", r"\1$-$", small)


def _prose(text: str) -> str:
    """Escape a sentence, and let a line break inside a very long name."""
    words = (textwrap.wrap(word, LETTERS, break_on_hyphens=False) for word in text.split())
    return " ".join(r"\allowbreak{}".join(map(for_latex, pieces)) for pieces in words)


def _header(block: list[Column], sides: str) -> Iterator[str]:
    if any(one.heading for one in block):
        headings, rules, start = [], "", 1
        for heading, run in groupby(block, lambda one: one.heading):
            count = len(list(run))
            text = _stack([*map(for_latex, textwrap.wrap(heading, LETTERS))], "c", "b")
            headings.append(rf"\multicolumn{{{count}}}{{c}}{{{text}}}")
            rules += rf"\cmidrule(l){{{start}-{start + count - 1}}}" if heading else ""
            start += count
        yield " & ".join(headings) + rf" \\ {rules}"
    yield " & ".join(_cell(one.title, side, "b") for one, side in zip(block, sides, strict=True)) + r" \\"


def _tabulars(block: list[Column], stretched: bool) -> Iterator[tuple[str, float]]:
    """Yield a block of columns in pieces that each fit a float, with their heights in lines."""
    sides = "l" + "c" * (len(block) - 1)
    opening = rf"\begin{{tabular*}}{{\linewidth}}{{@{{\extracolsep{{\fill}}}}{sides}@{{}}}}"
    opening, closing = (
        (opening, r"\end{tabular*}") if stretched else (rf"\begin{{tabular}}{{@{{}}{sides}@{{}}}}", r"\end{tabular}")
    )
    pieces: list[list[str]] = []
    heights: list[float] = []
    was_quoted = False
    for row in zip(*(one.cells for one in block), strict=True):
        if row[0].quoted and all(cell.value == MISSING for cell in row[1:]):
            continue
        lines = max(len(_lines(cell)) for cell in row)
        if not pieces or heights[-1] + lines > LINES:
            pieces.append([opening, r"\toprule", *_header(block, sides), r"\midrule"])
            heights.append(4)
        elif row[0].quoted and not was_quoted:
            pieces[-1].append(r"\midrule")
        was_quoted = row[0].quoted
        pieces[-1].append(" & ".join(map(_cell, row, sides)) + r" \\" + r" \addlinespace[2pt]" * (lines > 1))
        heights[-1] += lines + (lines > 1) / 4
    for piece, height in zip(pieces, heights, strict=True):
        yield "\n".join([*piece, r"\bottomrule", closing]), height


def latex(table: Table, label: str) -> str:
    """Return the table as one float or more, labelled `tab:LABEL`. Its verdicts and cautions become comments."""
    blocks = table.split(_width, ROOM)
    floats: list[list[str]] = []
    used = 0.0
    for block in blocks:
        for tabular, height in _tabulars(block, stretched=len(blocks) > 1):
            if not floats or used + height > LINES:
                floats.append([])
                used = 0
            floats[-1].append(tabular)
            used += height
    lines = [FIRST_LINE, *(f"% {' '.join(sentence.split())}" for sentence in [*table.verdicts, *table.cautions])]
    for place, tabulars in enumerate(floats, 1):
        caption = table.caption if place == 1 else f"{table.caption.removesuffix('.')} (continued)."
        lines += [
            r"\begin{table}[tp]\sloppy",
            rf"\caption{{{_prose(caption)}}}",
            rf"\label{{tab:{label}{f'-{place}' if place > 1 else ''}}}",
            rf"\centering\smallskip\fontsize{{8}}{{9.5}}\selectfont\setlength{{\tabcolsep}}{{{GAP / 2:g}pt}}",
            "\\par\\smallskip\n".join(tabulars),
        ]
        if place == len(floats) and table.notes:
            lines.append(
                rf"\par\smallskip\raggedright\fontsize{{7}}{{8}}\selectfont {_prose(' '.join(table.notes))}\par"
            )
        lines.append(r"\end{table}" + (r"\clearpage" if place % 10 == 0 else ""))  # LaTeX can hold only so many floats
    return "\n".join(lines) + "\n"
