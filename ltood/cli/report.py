"""ltood report"""

import argparse
from pathlib import Path

from ltood.cli.usage import COMMANDS
from ltood.errors import require
from ltood.reporting.grouping.paper import TABLES, paper_rows


def main(args: list[str]) -> None:
    parser = argparse.ArgumentParser("ltood report", description=COMMANDS["report"], allow_abbrev=False)
    parser.add_argument("runs", nargs="+", type=Path, help="run folders, or folders of them")
    parser.add_argument("--output", type=Path, default=Path("report.html"), help="the file to write (report.html)")
    parser.add_argument("--paper", choices=TABLES, help="add this table of the HPM paper as a labelled layer")
    parser.add_argument(
        "--export", type=Path, metavar="DIR", help="also write Markdown, CSV, LaTeX and the figures here"
    )
    parser.add_argument(
        "--figures", choices=("pdf", "svg", "png"), default="pdf", help="the exported figures' format (pdf)"
    )
    options = parser.parse_intermixed_args(args)
    output = options.output
    require(
        output.suffix.lower() in (".html", ".htm"), "--output must be an .html file; --export DIR writes the tables"
    )

    from ltood.reporting.grouping.comparison import compare
    from ltood.reporting.grouping.runs import find_folders
    from ltood.reporting.outputs.export import export
    from ltood.reporting.outputs.html import write_report
    from ltood.reporting.outputs.terminal import print_table
    from ltood.reporting.tables.curves import curve_tables
    from ltood.reporting.tables.ranking import main_table, study_table

    comparisons = compare(find_folders(options.runs))
    paper = paper_rows(options.paper) if options.paper else []
    write_report(comparisons, output, paper)
    if options.export:
        export(comparisons, options.export, options.figures, paper)
    print_table(study_table(comparisons) or main_table(comparisons[0]))
    for comparison in comparisons:
        for table in curve_tables(comparison):
            print_table(table)
    print(f"\nReport: {output}")
